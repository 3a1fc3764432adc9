"""A real engine with random weights, which would write anything but for its grammars."""

import asyncio
import contextlib
import json
import re
import shutil

import httpx
import jsonschema
import pytest

from lockstep.cluster.group.process_launcher import ProcessLauncher
from lockstep.deploy.config.server import configure_server, inspect_model
from lockstep.deploy.config.settings import Settings
from lockstep.deploy.runtime.embedded import embed
from tests.ingress.dialects import TOOLS, WEATHER, calls_in
from tests.ingress.serving import CHAT, COMPLETIONS, HELLO
from tests.metrics.deployment import SHAPE


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


WORD, FLAG = {"type": "string", "maxLength": 6}, {"type": "boolean"}
SCHEMAS = [
    record(ok=FLAG),
    record(name=WORD, age={"type": "integer", "minimum": 0, "maximum": 120}),
    record(outer=record(inner=record(leaf={"type": "null"}))),
    record(**{'é "語"\n': FLAG}),
    {"type": "object", "properties": {"a": FLAG, "b": WORD}, "additionalProperties": False},
    {"type": "object", "patternProperties": {"^[a-c]$": FLAG}, "additionalProperties": False, "maxProperties": 2},
    {"enum": ["red", 2, None, {"a": [1]}, "🎉"]},
    {"type": ["string", "null"], "minLength": 2, "maxLength": 4},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "ipv4"},
    {"type": "number", "exclusiveMinimum": -1.5, "maximum": 2.25},
    {"type": "integer", "multipleOf": 7, "minimum": -50, "maximum": 500},
    {"type": "array", "items": FLAG, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [WORD, {"const": 1}], "items": False, "minItems": 2},
    {"anyOf": [record(cat=WORD), record(dog=FLAG), {"type": "null"}]},
    {"oneOf": [record(kind={"const": "a"}, x=FLAG), record(kind={"const": "b"})]},
    {"allOf": [{"type": "integer", "minimum": 10}, {"maximum": 19}]},
    {"$defs": {"link": record(next={"anyOf": [{"$ref": "#/$defs/link"}, {"type": "null"}]})}, "$ref": "#/$defs/link"},
    {"type": "object"},
]


@pytest.fixture(scope="module")
def ask(folders, tmp_path_factory):
    """Return a function that posts a body and returns the reply's choices."""
    folder = tmp_path_factory.mktemp("random")
    config = json.loads((folders["pieces"] / "config.json").read_text()) | SHAPE | {"max_position_embeddings": 1024}
    shutil.copytree(folders["pieces"], folder, dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    settings = Settings(
        model=str(folder),
        tokenizer=str(folders["pieces"]),
        load_format="dummy",
        generation_config="vllm",
        device="cpu",
        tensor_parallel_size=1,
        threads_per_rank=1,
        num_gpu_blocks_override=256,
    )
    config = configure_server(settings, inspect_model(settings, download_weights=False), gpus=0)
    with asyncio.Runner() as runner:
        stack = contextlib.AsyncExitStack()
        app = runner.run(stack.enter_async_context(embed(config, [ProcessLauncher()]))).app
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://lockstep")

        def ask(path, **body):
            response = runner.run(client.post(path, json={"seed": 1} | body))
            assert response.status_code == 200, response.text
            return response.json()["choices"]

        yield ask
        runner.run(stack.aclose())


@pytest.mark.parametrize("nth", range(len(SCHEMAS)))
def test_sampled_replies_validate_or_run_out_of_tokens(ask, nth):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMAS[nth]}}
    choices = ask(CHAT, messages=HELLO, response_format=form, n=10, max_tokens=100)
    whole = [choice["message"]["content"] for choice in choices if choice["finish_reason"] != "length"]
    if SCHEMAS[nth] == {"type": "object"}:  # Random weights may never close a key of any length.
        assert all(re.match(r'{\s*["}]', choice["message"]["content"]) for choice in choices)
    else:
        assert whole
    for text in whole:
        jsonschema.validate(json.loads(text), SCHEMAS[nth], format_checker=jsonschema.FormatChecker())


def test_a_model_that_wants_only_newlines_still_writes_json(ask):
    newline = 3 + ord("\n")
    (choice,) = ask(COMPLETIONS, prompt="Hello", guided_json=SCHEMAS[0], logit_bias={newline: 100}, max_tokens=150)
    assert choice["text"].startswith("{\n")
    jsonschema.validate(json.loads(choice["text"]), SCHEMAS[0])


def test_any_model_can_be_made_to_call_a_tool(ask):
    for choice in ask(CHAT, messages=HELLO, tools=TOOLS, tool_choice=TOOLS[0], n=3):
        ((name, arguments),) = calls_in(choice["message"])
        assert (name, choice["finish_reason"]) == ("weather", "tool_calls")
        jsonschema.validate(arguments, WEATHER)


def test_a_model_that_wants_only_to_end_writes_min_tokens_first(ask):
    (choice,) = ask(COMPLETIONS, prompt="Hello", min_tokens=5, logit_bias={2: 100}, return_token_ids=True)
    assert (choice["token_ids"].index(2), choice["finish_reason"]) == (5, "stop")


def test_vanishing_temperature_or_top_p_is_greedy_and_logprobs_stay_finite(ask):
    greedy, *nearly = (
        ask(COMPLETIONS, prompt="Hello", **one)
        for one in [{"temperature": 0}, {"temperature": 1e-40}, {"top_p": 1e-12}]
    )
    assert nearly == [greedy, greedy]
    (choice,) = ask(COMPLETIONS, prompt="Hello world", temperature=0.02, top_p=0.1, logprobs=5, echo=True)
    assert all(-100 < logprob <= 0 for top in choice["logprobs"]["top_logprobs"][1:] for logprob in top.values())
