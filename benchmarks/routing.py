"""The share of prompt tokens that come from the prefix cache, when many conversations take turns on a server.

Run it against two servers that differ only in --routing. All conversations share a system prompt, and each opens
with a document of its own. The tokens are random, so no run finds an earlier one's.
"""

import argparse
import asyncio
import random

import httpx

_TOKENS = range(1000, 30_000)
_SYSTEM, _DOCUMENT, _QUESTION, _ANSWER = 64, 224, 32, 16


async def hit_rate(
    client: httpx.AsyncClient, conversations: int, turns: int, seed: int | None = None, at_once: int = 4
) -> float:
    chance, room = random.Random(seed), asyncio.Semaphore(at_once)
    system = chance.choices(_TOKENS, k=_SYSTEM)
    histories = [system + chance.choices(_TOKENS, k=_DOCUMENT) for _ in range(conversations)]

    async def take_turn(history: list[int]) -> tuple[int, int]:
        history += chance.choices(_TOKENS, k=_QUESTION)
        body = {"prompt": history, "max_tokens": _ANSWER, "ignore_eos": True, "return_token_ids": True}
        async with room:
            reply = (await client.post("/v1/completions", json=body)).raise_for_status().json()
        history += reply["choices"][0]["token_ids"]
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["usage"]["prompt_tokens"]

    counts = []
    for _ in range(turns):
        counts += await asyncio.gather(*map(take_turn, chance.sample(histories, conversations)))
    return sum(cached for cached, _ in counts) / sum(total for _, total in counts)


async def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.routing", description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--conversations", type=int, default=32)
    parser.add_argument("--turns", type=int, default=4)
    options = parser.parse_args()
    async with httpx.AsyncClient(base_url=options.url, timeout=600, trust_env=False) as client:
        print(f"{await hit_rate(client, options.conversations, options.turns):.1%} of prompt tokens were cached")


if __name__ == "__main__":
    asyncio.run(main())
