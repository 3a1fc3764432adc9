"""Chats through the whole server but for Serve, on four ranks with 4-bit weights, while a rank is killed."""

import asyncio
import json
import os
import random
import signal

import httpx
import jsonschema

from lockstep.cluster.group.process_launcher import ProcessLauncher
from lockstep.deploy.commands.cli import parse_settings
from lockstep.deploy.config.server import configure_server, inspect_model
from lockstep.deploy.runtime.embedded import embed
from tests import oracle
from tests.chat_tokenizer import write_chat_tokenizer
from tests.workers import unchecked

FLAGS = (
    f"-tp 4 --threads-per-rank 1 --quantization int4 --max-model-len 320 --runner-cls {unchecked.NAME} "
    '--num-gpu-blocks-override 200 --speculative-config {"method":"ngram"}'
)
DIGITS = {"type": "string", "pattern": "^[0-9]{40}$"}
SCHEMA = {"type": "object", "properties": {"digits": DIGITS}, "required": ["digits"], "additionalProperties": False}


def chat(text, **others):
    return {"messages": [{"role": "user", "content": text}], "seed": len(text), "stream": True, **others}


OPEN_ENDED = [chat("Tell me a story. " * 48 + ending) for ending in ("Now.", "Go on.", "A short one.")]
STRUCTURED = chat("Count.", response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}})
TOOL = {"type": "function", "function": {"name": "dial", "parameters": SCHEMA}}
CALL = chat("Dial.", tools=[TOOL], tool_choice={"type": "function", "function": {"name": "dial"}})


async def answer(http, body):
    """Return a stream's text, the arguments of its call, and its finish reasons."""
    *events, last = (await http.post("/v1/chat/completions", json=body)).raise_for_status().text.split("\n\n")[:-1]
    assert last == "data: [DONE]"
    choices = [json.loads(event[6:])["choices"][0] for event in events if event.startswith("data: ")]
    calls = [call for choice in choices for call in choice["delta"].get("tool_calls", [])]
    return (
        "".join(choice["delta"].get("content") or "" for choice in choices),
        "".join(call["function"].get("arguments", "") for call in calls),
        [choice["finish_reason"] for choice in choices if choice["finish_reason"]],
    )


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)


async def kill_a_rank_midway(router):
    def under_way():
        running = [entry.progress for entry in router._entries.values()]
        return [each.request for each in running if each.next_position > each.request.prompt_len + 2]

    await until(lambda: sum(each.grammar is not None for each in under_way()) == 2 and len(under_way()) >= 8)
    os.kill(router.describe()["groups"][0]["ranks"][2]["pid"], signal.SIGKILL)


def test_32_users_of_a_few_prompts_a_structured_stream_and_a_tool_call_lose_nothing(tmp_path):
    model = oracle.save_random_llama(tmp_path / "model", vocab_size=49_152, max_position_embeddings=320)
    settings = parse_settings(["serve", str(model), "--tokenizer", str(write_chat_tokenizer(tmp_path)), *FLAGS.split()])
    config = configure_server(settings, inspect_model(settings, download_weights=False), 0, one_host=True)
    bodies, samples = [STRUCTURED, CALL, *OPEN_ENDED], [0, 1, *random.Random(0).choices([2, 3, 4], k=32)]

    async def run():
        async with embed(config, [ProcessLauncher()]) as server:
            http = httpx.AsyncClient(transport=httpx.ASGITransport(server.app), base_url="http://lockstep")
            undisturbed = await asyncio.gather(*(answer(http, body) for body in bodies))
            users = (answer(http, bodies[sample]) for sample in samples)
            *answers, _ = await asyncio.gather(*users, kill_a_rank_midway(server.router))
            # The step after a stop is still in flight when its client has the answer.
            await until(lambda: server.router.describe()["groups"][0]["kv_blocks_in_use"] == 0)
            return undisturbed, answers, server.router.describe()["groups"][0]

    undisturbed, answers, group = asyncio.run(run())
    assert answers == [undisturbed[sample] for sample in samples]
    assert [reasons for *_, reasons in undisturbed[2:]] == [["length"]] * 3
    jsonschema.validate(json.loads(answers[0][0]), SCHEMA)
    jsonschema.validate(json.loads(answers[1][1]), SCHEMA)
    assert (group["recoveries"], len(group["ranks"])) == (1, 4)
