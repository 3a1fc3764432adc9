"""The product as users run it: `lockstep serve`, streams over HTTP, and a rank that is killed under them."""

import os
import signal
from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.gpu_check.engine import FLOAT16_TOLERANCE
from benchmarks.gpu_check.report import Check, Figures, Setting
from benchmarks.gpu_check.small_model import SmallModel
from tests.server import Server, wait_for
from tests.streams import Stream

_NEW_TOKENS = 3000


def checks(setting: Setting) -> Iterator[Check]:
    yield Check("served over HTTP, and a kill", partial(_serve_and_kill, setting))


def _serve_and_kill(setting: Setting) -> Figures:
    model = SmallModel(setting, max_position_embeddings=4096)
    size = 2 if setting.device == "cpu" else min(2, torch.cuda.device_count())
    flags = ["--device", setting.device, "-tp", str(size), "--dtype", "float16", "--max-num-seqs", "8"]
    body = {"max_tokens": _NEW_TOKENS, "temperature": 0, "ignore_eos": True}
    prompts = [[5, 6, 7], [8] * 20]
    with Server(str(model.with_tokenizer()), *flags) as server:
        victim = server.ready_group()["ranks"][-1]["pid"]
        streams = [Stream(server.http, body | {"prompt": prompt}) for prompt in prompts]
        wait_for(lambda: all(stream.arrivals or stream.error for stream in streams), "the first tokens")
        os.kill(victim, signal.SIGKILL)
        assert not any(stream.done for stream in streams), "a stream ended before the kill"
        for stream in streams:
            assert stream.wait().done and not stream.error, f"a stream broke: {stream.error}"
        group = server.ready_group()
    assert not group["failed_kernels"], f"it fell back to the reference: {group['failed_kernels']}"
    assert group["recoveries"] == 1, f"there were {group['recoveries']} recoveries: {group['incidents']}"
    for prompt, stream in zip(prompts, streams, strict=True):
        assert len(stream.tokens[0]) == _NEW_TOKENS, f"a stream has {len(stream.tokens[0])} tokens"
        model.judge_tokens(prompt, stream.tokens[0], FLOAT16_TOLERANCE)
    pause_s = max(stream.longest_pause_s() for stream in streams)
    return {"ranks": size, "backend": group["backend"], "ready_after_s": server.ready_after_s, "pause_s": pause_s}
