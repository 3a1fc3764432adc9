"""What `lockstep status` shows. All that a server says goes in as `Text`, which is never read as markup."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from lockstep.deploy.commands.clients.metrics import Reading
from lockstep.deploy.commands.clients.terminal import plain_line

_STATE_STYLES = {"ready": "green", "unhealthy": "red", "lost": "red"}
_RATES = {"generation_tokens_total": "output", "prompt_tokens_total": "prompt"}
_LATENCIES = {
    "time_to_first_token_seconds": "first token",
    "inter_token_latency_seconds": "between tokens",
    "e2e_request_latency_seconds": "whole request",
}
_INCIDENTS_SHOWN = 10

Json = dict[str, Any]


@dataclass(frozen=True)
class Snapshot:
    url: str
    why_not_ready: str | None
    cluster: Json
    readings: list[Reading]
    """Oldest first."""
    why_no_metrics: str | None


def render(snapshot: Snapshot) -> RenderableType:
    groups, why = snapshot.cluster["groups"], snapshot.why_not_ready
    verdict = Text("ready", "bold green") if why is None else Text(f"not ready: {plain_line(why)}", "bold red")
    parts = [
        Text.assemble(f"{snapshot.url} is ", verdict),
        _table("Group|State|Epoch|Recoveries|Running|Waiting|KV blocks in use", map(_group_row, groups)),
        _table("Group|Rank|Node|Pid|Device|Weights", _rank_rows(groups)),
        _table("Slow group|Kernel that failed its check|Reason", _failed_kernel_rows(groups)),
        _throughput(snapshot),
        _table("Latency|p50|p99|Over", _latency_rows(snapshot.readings)),
        _table("Incident in|Epoch|Cause|Action", _incident_rows(snapshot.cluster)) or Text("No incidents."),
    ]
    return Group(*[line for part in parts if part is not None for line in (Text(), part)][1:])


def _table(headings: str, rows: Iterable[list[Any]]) -> Table | None:
    table = Table(*(Column(heading, overflow="fold") for heading in headings.split("|")), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else _text(cell) for cell in row))
    return table if table.row_count else None


def _text(value: object, style: str = "") -> Text:
    return Text("-" if value is None else plain_line(value), style)


def _group_row(group: Json) -> list[Any]:
    used, total, state = group.get("kv_blocks_in_use", 0), group.get("kv_blocks_total"), group.get("state")
    counts = map(group.get, ("epoch", "recoveries", "running", "waiting"))
    blocks = f"{used:,} of {total:,} ({used / total:.0%})" if total else None
    name = f"{group.get('id')} ({group['model']})" if "model" in group else group.get("id")
    return [name, _text(state, _STATE_STYLES.get(str(state), "yellow")), *counts, blocks]


def _rank_rows(groups: list[Json]) -> Iterator[list[Any]]:
    for group in groups:
        for rank in (ranks := group.get("ranks", [])):
            name = f"{rank.get('rank')} (stage {rank.get('stage')})" if ranks[-1].get("stage") else rank.get("rank")
            weights = f"{rank['weight_bytes'] / 2**20:,.0f} MiB" if rank.get("weight_bytes") else None
            yield [group.get("id"), name, *map(rank.get, ("node", "pid", "device")), weights]


def _failed_kernel_rows(groups: list[Json]) -> Iterator[list[Any]]:
    for group in groups:
        for failure in group.get("failed_kernels", []):
            yield [group.get("id"), *map(failure.get, ("operation", "reason"))]


def _throughput(snapshot: Snapshot) -> Text:
    if snapshot.why_no_metrics is not None:
        return _text(f"No throughput or latency: /metrics cannot be read ({snapshot.why_no_metrics}).")
    if len(snapshot.readings) < 2:
        return Text("Tokens a second: measuring")
    earlier, latest = snapshot.readings[-2:]
    rates = ((latest.rate(name, earlier), label) for name, label in _RATES.items())
    return Text("Tokens a second: " + ", ".join(f"{'-' if r is None else f'{r:,.1f}'} {label}" for r, label in rates))


def _latency_rows(readings: list[Reading]) -> Iterator[list[Any]]:
    """Recent requests say the most, but a quiet server has had none."""
    for name, label in _LATENCIES.items() if readings else ():
        first, latest = readings[0], readings[-1]
        for earlier, span in ((first, f"the last {latest.at_s - first.at_s:.0f} s"), (None, "all requests")):
            median, tail = (latest.quantile(name, share, earlier) for share in (0.5, 0.99))
            if median is not None and tail is not None:
                yield [label, _duration(median), _duration(tail), span]
                break


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


def _incident_rows(cluster: Json) -> Iterator[list[Any]]:
    for source in [*cluster["groups"], {**cluster.get("ingress", {}), "id": "ingress"}]:
        for incident in source.get("incidents", [])[-_INCIDENTS_SHOWN:]:
            yield [source.get("id"), *map(incident.get, ("epoch", "cause", "action"))]
