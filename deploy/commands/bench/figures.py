"""A run's figures, under the names that `vllm bench serve` saves them by."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from lockstep.deploy.commands.bench.flags import LATENCIES
from lockstep.deploy.commands.bench.load import Run
from lockstep.deploy.commands.bench.replies import Reply

Figures = dict[str, Any]


def summarize(run: Run, percentiles: Sequence[float], limits_ms: Mapping[str, float]) -> Figures:
    """Failed requests count towards the duration, and nothing else."""
    inputs, outputs = (sum(getattr(each, name) for each in run.replies) for name in ("input_tokens", "output_tokens"))
    latencies = [_latencies_ms(reply) for reply in run.replies]
    good = sum(all(max(each[name], default=0) <= limit for name, limit in limits_ms.items()) for each in latencies)
    figures: Figures = {
        "max_concurrency": run.load.max_concurrency,
        "request_rate": "inf" if run.load.request_rate == math.inf else run.load.request_rate,
        "burstiness": run.load.burstiness,
        "duration": run.duration_s,
        "completed": len(run.replies),
        "failed": len(run.failures),
        "total_input_tokens": inputs,
        "total_output_tokens": outputs,
        "request_throughput": len(run.replies) / run.duration_s,
        "request_goodput": good / run.duration_s if limits_ms else None,
        "output_throughput": outputs / run.duration_s,
        "total_token_throughput": (inputs + outputs) / run.duration_s,
    }
    for name in LATENCIES:
        if values := [value for each in latencies for value in each[name]]:
            found = {"mean": np.mean(values), "median": np.median(values), "std": np.std(values)}
            found |= {f"p{rank:g}": np.percentile(values, rank) for rank in percentiles}
            figures |= {f"{statistic}_{name}_ms": float(value) for statistic, value in found.items()}
    return figures


def _latencies_ms(reply: Reply) -> dict[str, list[float]]:
    first, last = reply.chunk_times[0], reply.chunk_times[-1]
    seconds = {
        "ttft": [first - reply.began_at],
        "tpot": [(last - first) / (reply.output_tokens - 1)] if reply.output_tokens > 1 else [],
        "itl": [later - earlier for earlier, later in pairwise(reply.chunk_times)],
        "e2el": [last - reply.began_at],
    }
    return {name: [1000 * value for value in values] for name, values in seconds.items()}
