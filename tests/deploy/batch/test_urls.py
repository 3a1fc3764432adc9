"""`-i` and `-o` as URLs."""

import json
import os
import signal
import sys
import threading
from pathlib import Path

import pytest

from tests.deploy.batch.files import COMPLETIONS, line, shout
from tests.deploy.batch.store import ACCESS_KEY, SECRET_KEY, store
from tests.deploy.clients.stand_in import spawn, wait_until

__all__ = ["store"]

OFFLINE = Path(__file__).parents[2] / "end_to_end" / "offline"
OUT, PARTS = "run/out.jsonl", "run/out.jsonl.parts/"


@pytest.fixture(autouse=True)
def no_stray_files(tmp_path_factory, monkeypatch):
    """A URL must never be taken for a relative path."""
    monkeypatch.chdir(working := tmp_path_factory.mktemp("working"))
    monkeypatch.setattr("lockstep.deploy.commands.batch.output_url.FIRST_PERIOD_S", 0.01)
    yield
    assert not list(working.iterdir())


@pytest.fixture
def to_store(files, store):
    files.write(line("a"), line("b"))
    files.output = store.url(OUT)


def texts(content):
    return sorted(json.loads(row)["response"]["body"]["choices"][0]["text"] for row in content.splitlines())


def in_parts(store):
    return b"".join(store.get(name) for name in store.names(PARTS) if name.endswith(".jsonl"))


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGKILL, -9), (signal.SIGTERM, 143)])
def test_a_killed_run_resumes_from_s3_with_no_row_lost_or_doubled(server, batch, files, store, tmp_path, stop, status):
    names, released = [f"n{number:02}" for number in range(60)], threading.Event()
    held = names[5::10]

    def answer(body):
        released.wait(60 if body["prompt"] in held else 0)
        return shout(body)

    server.routes[COMPLETIONS] = answer
    store.put("in.jsonl", "\r\n".join(map(line, names)).encode("utf-16"))
    files.input, files.output = store.url("in.jsonl"), store.url(OUT)
    environment = os.environ | {"PYTHONPATH": str(OFFLINE), "OUTSIDE_CONTACTS": str(tmp_path / "contacts")}
    with spawn("batch", *files.flags, "--url", server.url, "--concurrency", 4, env=environment) as process:
        wait_until(lambda: process.poll() is not None or (len(server.bodies), in_parts(store).count(b"\n")) == (36, 32))
        process.send_signal(stop)
        assert process.wait() == status
    released.set()
    before, server.bodies = in_parts(store), []
    assert batch().returncode == 0
    assert sorted(body["prompt"] for body in server.bodies) == held[:4] + names[36:]
    assert store.names() == ["in.jsonl", OUT]
    assert store.get(OUT).startswith(before)
    assert texts(store.get(OUT)) == [name.upper() for name in names]
    assert not (tmp_path / "contacts").exists()


def test_a_finished_object_is_resumed_when_lines_are_added(server, batch, files, store, to_store):
    assert batch().returncode == 0
    before = store.get(OUT)
    assert (batch().returncode, store.get(OUT)) == (0, before)
    files.write(line("a"), line("b"), line("c"))
    assert (batch().returncode, len(server.bodies), store.names()) == (0, 3, [OUT])
    assert store.get(OUT).startswith(before) and texts(store.get(OUT)) == ["A", "B", "C"]


@pytest.mark.parametrize(("method", "ending"), [("PUT", OUT), ("DELETE", ".jsonl")])
def test_a_run_that_fails_as_it_joins_its_parts_says_so_and_loses_no_row(
    server, batch, store, to_store, method, ending
):
    store.refuses = lambda asked, path: asked == method and path.endswith(ending)
    assert batch("--retry-timeout", 0.05).returncode == 1
    store.refuses = lambda *_: False
    assert (batch().returncode, len(server.bodies), store.names()) == (0, 2, [OUT])
    assert texts(store.get(OUT)) == ["A", "B"]


def test_a_store_that_fails_for_a_while_is_tried_again(batch, store, to_store):
    refusals = iter([True] * 3)
    store.refuses = lambda method, path: method == "PUT" and path.endswith(".jsonl") and next(refusals, False)
    result = batch()
    assert (result.returncode, "trying again" in result.stderr, texts(store.get(OUT))) == (0, True, ["A", "B"])


def test_an_object_of_many_blocks_arrives_whole(server, batch, files, store, to_store):
    names = [letter * 2**20 for letter in "abcdefghijklmnopqrst"]
    files.write(*(line(name[0], prompt=name) for name in names))
    assert batch().returncode == 0
    assert texts(store.get(OUT)) == [name.upper() for name in names]


@pytest.mark.parametrize("rival_finishes", [False, True])
def test_of_two_runs_on_one_url_the_slower_stops(server, batch, files, store, to_store, rival_finishes):
    files.write(line("a"))
    released = threading.Event()
    server.routes[COMPLETIONS] = lambda body: released.wait(60) and shout(body | {"prompt": "slower"})
    with spawn("batch", *files.flags, "--url", server.url) as slower:
        wait_until(lambda: server.bodies or slower.poll() is not None)
        server.routes[COMPLETIONS] = shout
        store.refuses = lambda method, path: not rival_finishes and method == "PUT" and path.endswith(OUT)
        batch("--retry-timeout", 0.05)
        store.refuses = lambda *_: False
        released.set()
        assert slower.wait() == 1
    assert (batch().returncode, store.names(), texts(store.get(OUT))) == (0, [OUT], ["A"])


def test_another_model_is_refused_at_a_url_too(batch, files, store, to_store):
    batch()
    before = store.get(OUT)
    files.write(line("a"), line("b"), line("c"))
    assert (batch("alias").returncode, store.names(), store.get(OUT)) == (2, [OUT], before)


def test_an_object_that_is_not_an_output_is_refused_untouched(batch, store, to_store):
    store.put(OUT, b"my notes\n")
    result = batch()
    assert (result.returncode, "is not a row" in result.stderr) == (2, True)
    assert (store.names(), store.get(OUT)) == ([OUT], b"my notes\n")


@pytest.mark.parametrize(
    ("output", "said"),
    [
        ("s3://misspelt/out.jsonl", "no such object, folder or bucket"),
        ("s3://BUCKET", "name of an object"),
        ("s3://BUCKET/run/", "name of an object"),
        ("s3://BUCKET/run", "is a folder"),
        ("s3:/BUCKET/out.jsonl", "mistyped URL"),
        (" s3://BUCKET/out.jsonl", "mistyped URL"),
        ("s4://BUCKET/out.jsonl", "unknown scheme s4"),
        ("memory://out.jsonl", "would not outlast"),
        ("simplecache::s3://BUCKET/out.jsonl", "would not outlast"),
        ("http://127.0.0.1/out.jsonl", "cannot be written"),
        ("-", "name a file"),
    ],
)
def test_an_output_that_could_not_be_kept_is_refused_before_any_request(server, batch, files, store, output, said):
    store.put("run/notes", b"")
    files.write(line("a"))
    files.output = output.replace("BUCKET", store.bucket)
    result = batch()
    assert (result.returncode, server.bodies, store.names()) == (2, [], ["run/notes"])
    assert said in result.stderr


@pytest.mark.parametrize("flag", ["input", "output"])
@pytest.mark.parametrize(("scheme", "package"), [("gs", "gcsfs"), ("az", "adlfs")])
def test_a_missing_package_is_named(batch, files, monkeypatch, flag, scheme, package):
    monkeypatch.setitem(sys.modules, package, None)
    files.write(line("a"))
    setattr(files, flag, f"{scheme}://bucket/file.jsonl")
    result = batch()
    assert (result.returncode, f"pip install {package}" in result.stderr) == (2, True)


def test_a_file_url_is_a_path(batch, files):
    files.write(line("a"))
    output = files.output
    files.input, files.output = f"file://{files.input}", f"file://{output}"
    assert (batch().returncode, texts(output.read_bytes())) == (0, ["A"])


def test_a_presigned_input_is_read_and_its_signature_is_not_logged(server, batch, files):
    path = "/in.jsonl?Signature=private%2Fsignature%3D"
    files.input = server.url + path
    for answer, status, said in [
        ((403, "no"), 2, "the server answered 403"),
        ((404, "no"), 2, "no such object"),
        ((200, ""), 0, "in.jsonl?*** holds no requests"),
        ((200, line("a")), 0, "1 of 1 rows"),
    ]:
        server.routes[path] = answer
        result = batch()
        assert (result.returncode, said in result.stderr, "private" in result.stderr) == (status, True, False)


def test_an_input_whose_download_is_cut_short_is_refused(server, batch, files):
    server.routes["/in.jsonl"] = (200, iter([f"{line('a')}\n".encode()]), {"content-length": 999})
    files.input = f"{server.url}/in.jsonl"
    assert (batch().returncode, server.bodies) == (2, [])


@pytest.mark.parametrize("flag", ["input", "output"])
@pytest.mark.parametrize(
    "url",
    [
        "s3://BUCKET/file.jsonl",
        f"s3://{ACCESS_KEY}:{SECRET_KEY}@BUCKET/file.jsonl",
        f"s3:/{ACCESS_KEY}:{SECRET_KEY}@BUCKET/file.jsonl",
        "s4://user:private?word@BUCKET/file.jsonl",
        "s4://BUCKET:1/file.jsonl?user=a@b&token=private",
        "http://user:private@SERVER/missing.jsonl",
    ],
)
def test_no_credential_reaches_a_message(server, batch, files, store, caplog, flag, url):
    store.refuses = lambda *_: True
    files.write(line("a"))
    setattr(files, flag, url.replace("BUCKET", store.bucket).replace("SERVER", server.url.removeprefix("http://")))
    result = batch()
    assert (result.returncode, result.stderr.startswith("lockstep: ")) == (2, True)
    assert "private" not in (result.stdout + result.stderr + caplog.text).lower()
