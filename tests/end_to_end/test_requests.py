"""Awkward requests against GPT-2 on two actors over gloo, with room for 64 tokens, four sequences, and a key."""

import json
import socket

import httpx
import pytest
from google.protobuf import descriptor_pool, json_format, message_factory
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from lockstep.deploy.commands.cli import main
from lockstep.v1 import inference_pb2 as pb
from tests.end_to_end.checks import complete, largest_logprob_error, wait_until_idle
from tests.end_to_end.grpc_client import GrpcClient, code_of
from tests.oracle import DISTILGPT2
from tests.server import wait_for
from tests.streams import Stream

API_KEY = "a secret"
GRPC = GrpcClient(API_KEY)
ARGUMENTS = (
    f"{DISTILGPT2} -tp 2 --dtype float32 --collective gloo --num-gpu-blocks-override 4 --max-num-seqs 4 "
    f"--grpc-port {GRPC.port} --root-path /llm"
)
NEIGHBOUR = {"prompt": "Next door", "max_tokens": 8, "seed": 4, "ignore_eos": True}
GREEDY = {"prompt": "The sky is", "max_tokens": 4, "temperature": 0}


@pytest.fixture(scope="module")
def undisturbed(server):
    return Stream(server.http, NEIGHBOUR).wait().outcome


@pytest.fixture(autouse=True)
def neighbour(server, undisturbed):
    """Beside every test a stream finishes unchanged, and afterwards no block is in use and no rank has failed."""
    stream = Stream(server.http, NEIGHBOUR)
    yield stream
    assert stream.wait().outcome == undisturbed
    wait_until_idle(server)
    assert server.groups()[0]["epoch"] == 1


def text(reply):
    return reply["choices"][0]["text"]


def test_the_bench_command_measures_it(server, capsys):
    sizes = "--num-prompts 3 --random-input-len 5 --random-output-len 4 --max-concurrency 1"
    assert main(["bench", "--url", str(server.http.base_url), "--api-key", API_KEY, *sizes.split()]) == 0
    assert "3 requests in" in capsys.readouterr().out


def test_logprobs_are_those_of_transformers(server):
    assert largest_logprob_error(server, DISTILGPT2) < 0.002


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ('{"prompt": [11, 50257]}', "prompt"),
        ('{"prompt": [11, -3]}', "prompt"),
        ('{"prompt": "a", "logit_bias": {"700000": 1}}', "logit_bias"),
        ('{"prompt": "a", "logit_bias": {"pear": 1}}', "logit_bias"),
        ('{"prompt": ""}', "prompt"),
        ('{"prompt": []}', "prompt"),
        ('{"prompt": ["ok", ""]}', "prompt"),
        (json.dumps({"prompt": [5] * 65}), "64"),
        ('{"prompt": "a", "temperature": NaN}', "NaN"),
        ('{"prompt": "a", "top_p": Infinity}', "Infinity"),
        ('{"prompt": "a", "repetition_penalty": 0}', "repetition_penalty"),
        ('{"prompt": "a", "n": 1000000}', "2048"),
    ],
    ids=lambda value: value[:40],
)
def test_bad_input_gets_a_400_that_names_the_cause(server, body, named):
    response = server.http.post("/v1/completions", content=body)
    assert response.status_code == 400
    assert named in json.dumps(response.json()["error"]).replace("2,048", "2048")


def test_the_context_is_what_the_kv_cache_holds_and_can_be_used_to_the_last_token(server):
    assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == 64
    assert complete(server, prompt=[5] * 63, max_tokens=1)["usage"]["total_tokens"] == 64
    scored = complete(server, prompt=[5] * 64, max_tokens=0, echo=True, logprobs=0)["choices"][0]["logprobs"]
    assert [value is None for value in scored["token_logprobs"]] == [True] + [False] * 63


@pytest.mark.parametrize("extreme", [{"temperature": 1e-40}, {"temperature": 1, "top_p": 1e-12}])
def test_extreme_sampling_values_give_the_greedy_output(server, extreme):
    assert text(complete(server, **GREEDY | extreme)) == text(complete(server, **GREEDY))


def test_more_choices_than_can_run_at_once_all_come(server):
    choices = complete(server, prompt="A", n=9, max_tokens=3, seed=1, ignore_eos=True)["choices"]
    assert [choice["index"] for choice in choices] == list(range(9))
    assert len({choice["text"] for choice in choices}) > 4


def test_half_an_emoji_is_replaced(server):
    body = r'{"prompt": "Hi \ud83c", "stop": "\ud83c", "max_tokens": 1, "echo": true}'
    assert text(server.http.post("/v1/completions", content=body).json()).startswith("Hi \ufffd")


def test_a_request_as_clients_really_send_it_reads_as_the_clean_one(server):
    messy = GREEDY | {"max_tokens": None, "max_completion_tokens": 4, "stop": None, "novelty": 1}
    body = b"\xef\xbb\xbf" + json.dumps(messy).encode()
    for headers in ({}, {"content-type": "application/x-www-form-urlencoded"}):
        assert text(server.http.post("/completions", content=body, headers=headers).json()) == text(
            complete(server, **GREEDY)
        )


def test_only_health_and_readiness_are_open_without_the_key(server):
    paths = ("/health", "/ready", "/cluster", "/v1/models")
    for url in (server.url, f"{server.url}/llm"):
        assert [httpx.get(url + path, trust_env=False).status_code for path in paths] == [200, 200, 401, 401]
    assert httpx.get(f"{server.url}/llm/v1/models", headers={"x-api-key": API_KEY}, trust_env=False).status_code == 200


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_stops_running_and_queued_sequences(server, neighbour, stream):
    neighbour.wait()
    body = json.dumps({"prompt": "A", "n": 200, "max_tokens": 60, "ignore_eos": True, "stream": stream})
    headers = f"Host: test\r\nAuthorization: Bearer {API_KEY}\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as connection:
        connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
        wait_for(lambda: server.groups()[0]["kv_blocks_in_use"] and server.groups()[0]["waiting"] > 100, "a queue")
        steps = server.groups()[0]["steps"]
    wait_until_idle(server)
    assert server.groups()[0]["steps"] - steps < 40


def test_grpc_is_found_by_reflection_and_says_what_http_does(server):
    database = ProtoReflectionDescriptorDatabase(GRPC.channel)
    assert "lockstep.v1.Inference" in database.get_services()
    service = descriptor_pool.DescriptorPool(database).FindServiceByName("lockstep.v1.Inference")
    method = service.methods_by_name["Generate"]
    request, reply = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
    call = GRPC.channel.unary_unary("/lockstep.v1.Inference/Generate", request.SerializeToString, reply.FromString)
    expected = text(complete(server, **GREEDY))
    assert call(json_format.ParseDict(GREEDY, request()), metadata=GRPC.metadata).text == expected
    assert "".join(each.text for each in GRPC.GenerateStream(pb.GenerateRequest(**GREEDY))) == expected


def test_every_grpc_method_needs_the_key_and_a_refusal_logs_no_traceback(server):
    for method in pb.DESCRIPTOR.services_by_name["Inference"].methods:
        request = getattr(pb, method.input_type.name)()
        assert code_of(getattr(GRPC, method.name), request, metadata=[]) == "UNAUTHENTICATED"
    wait_for(lambda: "/ChatStream status=401" in server.log, "the line of the last refusal")
    assert "Traceback" not in server.log


def test_no_port_reaches_the_other_methods_of_the_ingress(server):
    for name in ("drain", "wait_until_ready", "__call__"):
        for service in ("lockstep.v1.Inference", "ray.serve.RayServeAPIService"):
            call = GRPC.channel.unary_unary(f"/{service}/{name}")
            assert code_of(call, b"", metadata=GRPC.metadata) == "UNIMPLEMENTED"
        assert server.http.post(f"/{name}", json={"timeout_s": 0}).status_code == 404
    assert server.status("/ready") == 200


@pytest.mark.parametrize("ending", ["cancel", "cancel a stream", "deadline"])
def test_a_grpc_call_that_ends_early_stops_running_and_queued_sequences(server, neighbour, ending):
    neighbour.wait()
    request = pb.GenerateRequest(prompt="A", n=1000, max_tokens=60, ignore_eos=True)
    if ending == "deadline":
        assert code_of(GRPC.Generate, request, timeout=0.5) == "DEADLINE_EXCEEDED"
        steps = server.groups()[0]["steps"]
    else:
        call = (
            GRPC.Generate.func.future(request, metadata=GRPC.metadata)
            if ending == "cancel"
            else GRPC.GenerateStream(request)
        )
        wait_for(lambda: server.groups()[0]["kv_blocks_in_use"] and server.groups()[0]["waiting"] > 100, "a queue")
        steps = server.groups()[0]["steps"]
        call.cancel()
    wait_until_idle(server)
    assert server.groups()[0]["steps"] - steps < 40
