"""A chaos soak: clients stream while real signals hit ranks and the controller.

Every finished stream is compared with the same seeded request run before any fault. The exit status is 0
only if none was lost or changed, no block leaked, and memory grew by less than 5%.
"""

import argparse
import contextlib
import itertools
import random
import signal
import statistics
import sys
import threading
import time
from collections import Counter, defaultdict
from typing import Any

import psutil

from tests.server import Server, wait_for
from tests.streams import Stream

FAULTS = {
    "kill rank 0": (0, signal.SIGKILL),
    "kill controller": (None, signal.SIGKILL),
    "kill rank 1": (1, signal.SIGKILL),
    "freeze rank": (1, signal.SIGSTOP),
    "freeze controller": (None, signal.SIGSTOP),
}
_OPENINGS = [
    "Once upon a time",
    "The history of science shows that",
    "In a shocking finding, scientists",
    "def main():",
]
_DISTINCT_REQUESTS = 64
_CALM_S = 30.0
"""Load without faults, before each of the two readings of memory."""
_MAX_MEMORY_GROWTH = 0.05


def make_requests(seed: int) -> list[dict[str, Any]]:
    choose = random.Random(seed).choice
    return [
        {
            "prompt": " ".join([choose(_OPENINGS)] * choose([1, 3, 12])),
            "max_tokens": choose([24, 64, 128]),
            "seed": index,
            "temperature": choose([0, 0.7, 1.0]),
            "n": choose([1, 1, 1, 2]),
            "frequency_penalty": choose([0, 0.5]),
            "stop": choose([[], [], [" which", "!"]]),
        }
        for index in range(_DISTINCT_REQUESTS)
    ]


class Clients:
    """Each sends one request after another, and hangs up on a tenth of them."""

    def __init__(self, server: Server, count: int, seed: int) -> None:
        self._server, self._requests = server, make_requests(seed)
        self._expected = [stream.wait().outcome for stream in [Stream(server.http, body) for body in self._requests]]
        self._stopping = threading.Event()
        self.verdicts: list[str] = []
        self.streams: list[Stream] = []
        self._threads = [threading.Thread(target=self._run, args=[seed + i], daemon=True) for i in range(count)]
        for thread in self._threads:
            thread.start()

    def mid_stream(self) -> list[Stream]:
        return [stream for stream in self.streams if stream.arrivals and stream.is_alive()]

    def stop(self) -> None:
        self._stopping.set()
        for thread in self._threads:
            thread.join()

    def _run(self, seed: int) -> None:
        chance = random.Random(seed)
        while not self._stopping.is_set():
            index, leaves = chance.randrange(len(self._requests)), chance.random() < 0.1
            stream = Stream(self._server.http, self._requests[index], chance.randint(1, 10) if leaves else None)
            self.streams.append(stream)
            if stream.wait().error is not None or not (stream.done or leaves):
                print(f"lost: {stream.error}", flush=True)
                self.verdicts.append("lost")
                time.sleep(1)
            elif not stream.done:
                self.verdicts.append("hung up")
            else:
                self.verdicts.append("same" if stream.outcome == self._expected[index] else "changed")


def inject(server: Server, clients: Clients, name: str) -> float:
    """Send one fault while streams are running, wait until they run again, and return their longest pause."""
    rank, number = FAULTS[name]
    before = server.ready_group()
    victim = psutil.Process(before["controller_pid"] if rank is None else before["ranks"][rank]["pid"])
    running = wait_for(clients.mid_stream, "a running stream")
    victim.send_signal(number)
    began = time.monotonic()

    def has_recovered() -> bool:
        group = server.ready_group()
        return (group["id"], group["epoch"]) != (before["id"], before["epoch"])

    wait_for(has_recovered, f"recovery from {name}", 120)
    recovered = time.monotonic()
    wait_for(lambda: all(not s.is_alive() or s.arrivals[-1] > recovered for s in running), "streams to go on", 120)
    with contextlib.suppress(psutil.NoSuchProcess):
        victim.resume()
    return max(stream.longest_pause_s(began, recovered) for stream in running)


def memory_bytes(server: Server) -> float:
    """The median, over the last third of a calm spell, of the memory that each process has to itself."""
    time.sleep(_CALM_S * 2 / 3)
    readings = []
    for _ in range(5):
        time.sleep(_CALM_S / 15)
        readings.append(0)
        for process in server.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                readings[-1] += process.memory_full_info().uss
    return statistics.median(readings)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--minutes", type=float, default=15, help="of faults")
    parser.add_argument("--faults", type=int, default=30)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    options, extra = parser.parse_known_args()
    flags = ["-tp", "2", "--step-timeout", "5", "--controller-timeout", "5", "--num-gpu-blocks-override", "256"]
    pauses: defaultdict[str, list[float]] = defaultdict(list)
    with Server(options.model, *flags, *extra) as server:
        clients = Clients(server, options.clients, options.seed)
        first_bytes, began = memory_bytes(server), time.monotonic()
        for count, name in enumerate(itertools.islice(itertools.cycle(FAULTS), options.faults), 1):
            pauses[name].append(inject(server, clients, name))
            print(f"{time.monotonic() - began:4.0f} s  {name:18} paused {pauses[name][-1]:4.1f} s", flush=True)
            time.sleep(max(0, began + 60 * options.minutes * count / options.faults - time.monotonic()))
        last_bytes = memory_bytes(server)
        clients.stop()
        time.sleep(1)
        leaked = server.ready_group()["kv_blocks_in_use"]
    verdicts, growth = Counter(clients.verdicts), last_bytes / first_bytes - 1
    print(f"\n{'fault':18} count  median pause  longest")
    for name, seconds in pauses.items():
        print(f"{name:18} {len(seconds):5} {statistics.median(seconds):11.1f} s {max(seconds):6.1f} s")
    print("streams:", ", ".join(f"{verdicts[name]} {name}" for name in ("same", "hung up", "lost", "changed")))
    print(f"blocks leaked: {leaked}; memory: {first_bytes / 2**20:.0f} to {last_bytes / 2**20:.0f} MiB ({growth:+.1%})")
    return int(bool(verdicts["lost"] or verdicts["changed"] or leaked or growth >= _MAX_MEMORY_GROWTH))


if __name__ == "__main__":
    sys.exit(main())
