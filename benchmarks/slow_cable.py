"""A second way between two hosts' namespaces, with a delay and a bandwidth. Many kernels lack netem, so this relays."""

import fcntl
import multiprocessing
import os
import select
import struct
import subprocess
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tests.end_to_end.two_hosts import FAR, NEAR

_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
_MOST_PACKET_BYTES = 2**16


@contextmanager
def slow_cable(far: list[str], delay_s: float, bits_per_s: float) -> Iterator[Callable[[bool], None]]:
    """Call on the near host of `two_hosts`. Yield a switch: True moves all traffic here, open connections too."""
    ends = [_open_tun(name) for name in ("slow", "slow-far")]
    subprocess.run(["ip", "link", "set", "slow-far", "netns", far[-1].removeprefix("--net=")], check=True)
    sides = [([], "slow", NEAR, FAR), (far, "slow-far", FAR, NEAR)]
    for prefix, device, _, _ in sides:
        subprocess.run([*prefix, "ip", "link", "set", device, "up", "txqueuelen", "10000"], check=True)

    def switch(slow: bool) -> None:
        for prefix, device, own, other in sides:
            route = ["ip", "route", "replace", other, "dev", device if slow else "cable", "src", own]
            subprocess.run([*prefix, *route], check=True)

    relay = multiprocessing.get_context("fork").Process(target=_relay, args=(ends, delay_s, bits_per_s), daemon=True)
    relay.start()
    try:
        yield switch
    finally:
        switch(False)
        relay.kill()


def _open_tun(name: str) -> int:
    end = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(end, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TUN_WITHOUT_HEADER))
    return end


def _relay(ends: list[int], delay_s: float, bits_per_s: float) -> None:
    """Each way, a packet waits for the wire, takes its time on it, and then travels for `delay_s`."""
    os.nice(-20)  # A wire does not wait for a core.
    on_the_way: list[deque[tuple[float, bytes]]] = [deque(), deque()]
    free_at = [0.0, 0.0]
    while True:
        due = [packets[0][0] for packets in on_the_way if packets]
        for end in select.select(ends, [], [], max(0, min(due) - time.monotonic()) if due else None)[0]:
            way, packet = ends.index(end), os.read(end, _MOST_PACKET_BYTES)
            free_at[way] = max(free_at[way], time.monotonic()) + 8 * len(packet) / bits_per_s
            on_the_way[way].append((free_at[way] + delay_s, packet))
        for packets, out in zip(on_the_way, reversed(ends), strict=True):
            while packets and packets[0][0] <= time.monotonic():
                os.write(out, packets.popleft()[1])
