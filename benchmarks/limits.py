"""How long a real server with the default limits takes to refuse a large request past each. It needs Linux.

The model is a tiny random Llama with a long context. Times include sending, but not building, a request.
"""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import grpc

from benchmarks.memory import memory_bytes
from lockstep.deploy.config.settings import Settings
from lockstep.v1 import inference_pb2 as pb
from tests.server import Server, free_port

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CONTEXT, _ROUNDS, _TARGET_S = 2**17, 3, 1.0
_MODEL = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": _CONTEXT,
}
_CHATS = {"/v1/chat/completions": "messages", "/v1/responses": "input", "/v1/messages": "messages"}
_DEFAULT = {name: field.default for name, field in Settings.model_fields.items()}
_NEARLY_A_BODY = _DEFAULT["max_body_bytes"] - 2**16

Probe = tuple[str, str, Callable[[], str]]
"""A label, words that the refusal must hold, and a call that returns the server's answer."""


def turns(count: int, text: str) -> list[dict[str, str]]:
    return [{"role": ("assistant", "user")[(count - nth) % 2], "content": text} for nth in range(count)]


def over_http(server: Server, path: str, **fields: object) -> Callable[[], str]:
    body = json.dumps({"max_tokens": 1} | fields, separators=(",", ":")).encode()
    return lambda: server.http.post(path, content=body).text


def over_grpc(channel: grpc.Channel, request: pb.GenerateRequest | pb.ChatRequest) -> Callable[[], str]:
    method = "Chat" if isinstance(request, pb.ChatRequest) else "Generate"
    call: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(f"/lockstep.v1.Inference/{method}")
    body = request.SerializeToString()

    def send() -> str:
        try:
            return repr(call(body))
        except grpc.RpcError as error:
            return str(error)

    return send


def too_large(server: Server, channel: grpc.Channel) -> Iterator[Probe]:
    most, text = _DEFAULT["max_messages"], "word " * (_NEARLY_A_BODY // 5)
    complete = partial(over_http, server, "/v1/completions")
    yield "body", "Split the request", complete(prompt=text * 2)
    yield "nesting", "levels deep", complete(prompt=text, x=json.loads("[" * 200 + "]" * 200))
    yield "JSON items", "--max-json-items", complete(x=[[]] * (_NEARLY_A_BODY // 3))
    yield "token ids", "token ids", complete(prompt=[5] * (_NEARLY_A_BODY // 2))
    yield "sequences", "sequences in one request", complete(prompt=["a"] * 200_000)
    yield "context, one prompt", "context length", complete(prompt=text)
    for path, field in _CHATS.items():
        chat = partial(over_http, server, path)
        yield f"context, one message, {path}", "context length", chat(**{field: turns(1, text)})
        yield f"context, many messages, {path}", "context length", chat(**{field: turns(most, "a b c d e f g h")})
        yield f"messages, {path}", "--max-messages", chat(**{field: turns(50_000, "hi")})
    words, count = text[:5_000_000], partial(over_http, server, "/tokenize")
    yield "counting, characters", "this route takes", count(prompt=words, return_token_strs=True)
    yield "counting, tokens", "this route takes", count(prompt="a " * 2**19)
    chat = partial(over_http, server, "/v1/messages/count_tokens")
    yield "counting, one message", "this route takes", chat(messages=turns(1, words))
    yield "counting, token ids", "this route takes", over_http(server, "/detokenize", tokens=[5] * 2_000_000)
    call = partial(over_grpc, channel)
    yield "body, gRPC", "--max-body-bytes", call(pb.GenerateRequest(prompt=text + text[: 2**20]))
    yield "token ids, gRPC", "token ids", call(pb.GenerateRequest(prompt_token_ids=[5] * _NEARLY_A_BODY))
    yield "context, gRPC", "context length", call(pb.ChatRequest(messages=turns(most, "a b c d e f g h")))
    yield "messages, gRPC", "--max-messages", call(pb.ChatRequest(messages=turns(50_000, "hi")))


def one_more(server: Server, channel: grpc.Channel) -> Iterator[Probe]:
    for path, field in _CHATS.items():
        yield f"queue, {path}", "waiting", over_http(server, path, **{field: turns(1, "hi")})
    yield "queue, gRPC", "waiting", over_grpc(channel, pb.GenerateRequest(prompt="hi", max_tokens=1))


@contextmanager
def full_queue(server: Server) -> Iterator[None]:
    """Hold endless streams open, halving their choices at each refusal, until not even one more is taken."""
    body = {"prompt": "hi", "max_tokens": _CONTEXT - 1, "ignore_eos": True, "stream": True}
    choices = _DEFAULT["max_sequences_per_request"]
    with ExitStack() as streams:
        while choices:
            response = streams.enter_context(server.http.stream("POST", "/v1/completions", json=body | {"n": choices}))
            if response.is_error:
                choices //= 2
        yield


def measure(probes: Iterator[Probe]) -> bool:
    """Print each median, and return whether all are in time."""
    medians = []
    for label, words, send in probes:
        times = []
        for _ in range(_ROUNDS):
            began, answer = time.monotonic(), send()
            times.append(time.monotonic() - began)
            if words not in answer:
                raise RuntimeError(f"{label}: expected {words!r}, and got {answer[:500]}")
        medians.append(statistics.median(times))
        print(f"{label:48}{medians[-1]:5.2f} s", flush=True)
    return max(medians) < _TARGET_S


def main() -> int:
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(_MODEL))
        flags = ["--load-format", "dummy", "--tokenizer", _TOKENIZER, "--grpc-port", str(port), "--max-num-seqs", "1"]
        channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
        with Server(folder, *flags) as server, channel:
            before = {process: memory_bytes("VmHWM", process.pid) for process in server.processes()}
            in_time = measure(too_large(server, channel))
            growth = max(memory_bytes("VmHWM", each.pid) - peak for each, peak in before.items() if each.is_running())
            with full_queue(server):
                in_time &= measure(one_more(server, channel))
    print(f"No process's peak memory grew by more than {growth // 2**20} MiB.")
    return int(not in_time)


if __name__ == "__main__":
    sys.exit(main())
