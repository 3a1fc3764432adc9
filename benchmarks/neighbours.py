"""What one more request does to eight running streams, on a real server.

python -m benchmarks.neighbours [MODEL] [SERVE FLAGS]
"""

import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tests.server import Server, wait_for
from tests.streams import Stream

_STREAMS, _TOKENS, _ROUNDS = 8, 128, 9
_LONG_PROMPT = 4096
_PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 20}, "age": {"type": "integer", "minimum": 0}},
    "required": ["name", "age"],
    "additionalProperties": False,
}


def beside(server: Server, extra: dict[str, Any] | None) -> tuple[float, float]:
    """Return the streams' tokens a second, and their longest pause, with `extra` arriving once they have begun."""
    body = {"prompt": "Once upon a time", "max_tokens": _TOKENS, "ignore_eos": True}
    streams = [Stream(server.http, body | {"seed": seed}) for seed in range(_STREAMS)]
    wait_for(lambda: all(stream.arrivals for stream in streams), "the first tokens")
    began, tokens_before = time.monotonic(), sum(len(stream.tokens[0]) for stream in streams)
    others = [Stream(server.http, extra)] if extra else []
    ended = max(stream.wait().arrivals[-1] for stream in streams)
    if errors := [stream.error for stream in streams + others if stream.wait().error]:
        raise RuntimeError(errors[0])
    return (_STREAMS * _TOKENS - tokens_before) / (ended - began), max(each.longest_pause_s() for each in streams)


def beside_a_long_prompt(server: Server, round_: int) -> tuple[float, float, float]:
    """Return the streams' speed while it is computed, its wait, each over that alone, and their longest pause."""

    def first_token_s(token: int) -> float:
        sent, stream = time.monotonic(), Stream(server.http, {"prompt": [token] * _LONG_PROMPT, "max_tokens": 1})
        return stream.wait().arrivals[0] - sent

    def speed_during(wait: Callable[[], float | None]) -> tuple[float, float]:
        began, before = time.monotonic(), sum(len(stream.tokens[0]) for stream in streams)
        wait()
        seconds = time.monotonic() - began
        return (sum(len(stream.tokens[0]) for stream in streams) - before) / seconds, seconds

    alone_s = first_token_s(1000 + 2 * round_)
    body = {"prompt": "Once upon a time", "max_tokens": _LONG_PROMPT, "ignore_eos": True}
    streams = [Stream(server.http, body | {"seed": seed}) for seed in range(_STREAMS)]
    wait_for(lambda: all(stream.arrivals for stream in streams), "the first tokens")
    # The streams slow down as they grow, so their own speed is taken on both sides.
    before, _ = speed_during(partial(time.sleep, 2))
    during, beside_s = speed_during(partial(first_token_s, 1001 + 2 * round_))
    after, _ = speed_during(partial(time.sleep, 2))
    for stream in streams:
        stream.leave()
    pause_s = max(stream.wait().longest_pause_s() for stream in streams)
    return during / statistics.harmonic_mean([before, after]), beside_s / alone_s, pause_s


def extras(round_: int) -> dict[str, dict[str, Any] | None]:
    """Each round has a schema of its own, so that no cache helps."""
    people = {"type": "array", "items": _PERSON, "minItems": 50 + round_}
    plain = {"prompt": "People:", "max_tokens": _TOKENS, "ignore_eos": True, "seed": round_}
    return {
        "nothing": None,
        "a plain request": plain,
        "a structured request": plain | {"structured_outputs": {"json": people}},
    }


def main(arguments: Sequence[str]) -> int:
    with Server(*arguments or ["HuggingFaceTB/SmolLM2-135M-Instruct", "-tp", "auto"]) as server:
        rounds = [{name: beside(server, body) for name, body in extras(each).items()} for each in range(_ROUNDS)]
        long_rounds = [beside_a_long_prompt(server, each) for each in range(_ROUNDS)]
    for name in rounds[0]:
        speed, pause_s = map(statistics.median, zip(*(each[name] for each in rounds), strict=True))
        ratio = statistics.median(each[name][0] / each["nothing"][0] for each in rounds)
        print(f"beside {name:22}{speed:7.1f} tokens/s ({ratio:.2f}x), longest pause {1000 * pause_s:.0f} ms")
    ratio, wait, pause_s = map(statistics.median, zip(*long_rounds, strict=True))
    print(f"beside {_LONG_PROMPT} tokens: {ratio:.2f}x, longest pause {1000 * pause_s:.0f} ms")
    print(f"their first token takes {wait:.2f}x as long as alone")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
