"""What one more request does to eight running streams, on a real server.

python -m benchmarks.neighbours [MODEL] [SERVE FLAGS]
"""

import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any

from tests.server import Server, wait_for
from tests.streams import Stream

_STREAMS, _TOKENS, _ROUNDS = 8, 128, 9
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


def extras(round_: int) -> dict[str, dict[str, Any] | None]:
    """Each round has a schema and a prompt of its own, so that no cache helps."""
    people = {"type": "array", "items": _PERSON, "minItems": 50 + round_}
    plain = {"prompt": "People:", "max_tokens": _TOKENS, "ignore_eos": True, "seed": round_}
    return {
        "nothing": None,
        "a plain request": plain,
        "a structured request": plain | {"structured_outputs": {"json": people}},
        "a 4,096-token prompt": {"prompt": [1000 + round_] * 4096, "max_tokens": 1},
    }


def main(arguments: Sequence[str]) -> int:
    with Server(*arguments or ["HuggingFaceTB/SmolLM2-135M-Instruct", "-tp", "auto"]) as server:
        rounds = [{name: beside(server, body) for name, body in extras(each).items()} for each in range(_ROUNDS)]
    for name in rounds[0]:
        speed, pause_s = map(statistics.median, zip(*(each[name] for each in rounds), strict=True))
        ratio = statistics.median(each[name][0] / each["nothing"][0] for each in rounds)
        print(f"beside {name:22}{speed:7.1f} tokens/s ({ratio:.2f}x), longest pause {1000 * pause_s:.0f} ms")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
