"""Timing work on the card, and measuring what the card can do at best."""

import shutil
import signal
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch


def card_name(device: str) -> str:
    return torch.cuda.get_device_name() if device == "cuda" else "cpu"


def seconds_per_call(call: Callable[[], object], device: str, calls: int = 10) -> float:
    """On a GPU, time a graph of the calls, which is how they are served and leaves out the launches."""
    if device == "cpu":
        began = time.perf_counter()
        call()
        return time.perf_counter() - began
    stream, graph, times = torch.cuda.Stream(), torch.cuda.CUDAGraph(), []
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        call()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(calls):
            call()
    for _ in range(9):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # The card is busy with this one while the host queues the one that is timed.
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(float(start.elapsed_time(end)) / 1000 / calls)
    return statistics.median(times)


def bytes_per_second(device: str) -> float:
    """Counts the bytes that a copy reads and those that it writes."""
    source = torch.ones(2**30 if device == "cuda" else 2**22, dtype=torch.uint8, device=device)
    target = torch.zeros_like(source)
    return 2 * source.nbytes / seconds_per_call(lambda: target.copy_(source), device)


def flops_per_second(device: str) -> float:
    size, dtype = (8192, torch.bfloat16) if device == "cuda" else (256, torch.float32)
    left, right = torch.randn((2, size, size), dtype=dtype, device=device)
    return 2 * size**3 / seconds_per_call(lambda: left @ right.T, device)


@contextmanager
def sampling_busy_percent() -> Iterator[list[int]]:
    """Yield a list that, afterwards, has the driver's readings of how much of the time a kernel was running."""
    readings: list[int] = []
    if shutil.which("nvidia-smi") is None:
        yield readings
        return
    query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100"]
    command = ["nvidia-smi", f"--id=GPU-{torch.cuda.get_device_properties(0).uuid}", *query]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as sampler:
        try:
            yield readings
        finally:
            sampler.send_signal(signal.SIGINT)  # The end that it expects of a loop, so its output is flushed.
        readings += [int(word) for word in sampler.communicate()[0].split() if word.isdigit()]
