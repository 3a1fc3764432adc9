import json
import re
import resource
import signal
import subprocess
import threading
from pathlib import Path

import pytest

from tests.deploy.batch.files import COMPLETIONS, line, shout
from tests.deploy.clients.stand_in import spawn, wait_until


def prompts(server):
    sent, server.bodies = sorted(body["prompt"] for body in server.bodies), []
    return sent


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGKILL, -9), (signal.SIGTERM, 143)])
def test_a_killed_run_resumes_with_no_row_lost_or_doubled_and_a_live_one_locks_its_output(
    server, batch, files, stop, status
):
    names, released = [f"n{number:02}" for number in range(60)], threading.Event()
    held = names[5::10]

    def answer(body):
        released.wait(60 if body["prompt"] in held else 0)
        return shout(body)

    server.routes[COMPLETIONS] = answer
    files.write(*map(line, names))
    with spawn("batch", *files.flags, "--url", server.url, "--concurrency", 4) as process:
        wait_until(lambda: files.count() == 32 and len(server.bodies) == 36)
        rival = batch()
        assert (rival.returncode, "another run is writing" in rival.stderr) == (2, True)
        process.send_signal(stop)
        assert process.wait() == status
    released.set()
    before = files.output.read_bytes()
    prompts(server)
    assert batch().returncode == 0
    assert prompts(server) == held[:4] + names[36:]
    assert files.output.read_bytes().startswith(before)
    assert files.texts() == [name.upper() for name in names]


@pytest.mark.parametrize(
    ("kept", "padding", "again"),
    [(1, b"", ["b"]), (30, b"", ["b"]), (-2, b"", ["b"]), (-1, b"", []), (0, b"\0" * 9, ["b"]), (5, b"\0", ["b"])],
)
def test_a_torn_last_row_is_done_again(server, batch, files, kept, padding, again):
    files.write(line("a"), line("b"))
    batch("--concurrency", 1)
    first, second = files.output.read_bytes().splitlines(keepends=True)
    files.output.write_bytes(first + second[:kept] + padding)
    files.write(line("a"), line("b"), line("c"))
    prompts(server)
    assert batch().returncode == 0
    assert (prompts(server), files.texts()) == ([*again, "c"], ["A", "B", "C"])


def test_a_full_disk_stops_the_run_and_it_resumes(server, batch, files):
    files.write(*(line(f"n{number}") for number in range(20)))

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    with spawn("batch", *files.flags, "--url", server.url, preexec_fn=limit_files, stderr=subprocess.PIPE) as process:
        assert b"lockstep: cannot write to" in process.stderr.read()
        assert (process.wait(), files.output.stat().st_size) == (1, 1000)
    assert batch().returncode == 0
    assert files.texts() == [f"N{number}" for number in range(20)]


def test_the_output_in_the_manual_is_resumed(server, batch, files):
    """It stands for the outputs of earlier releases, so its ids must never be changed."""
    page = (Path(__file__).parents[3] / "docs" / "batch.md").read_text()
    requests, rows = re.findall(r"```jsonl\n(.*?)```", page, re.DOTALL)
    files.input.write_text(requests + line("new"))
    files.output.write_text(rows)
    assert (batch().returncode, prompts(server)) == (3, ["new"])
    assert [row["id"] for row in files.rows()[:3]] == [
        "batch_req_1_f8ed49d3220f5da0",
        "batch_req_2_796c44dd7cd95409",
        "batch_req_3_1f3896c1ec130618",
    ]


def test_a_finished_run_needs_no_model_and_keeps_its_exit_status(lockstep, batch, files):
    files.write(line("a"), "{")
    assert batch().returncode == 3
    files.write(line("a"), "{", "}")
    assert (lockstep("batch", files.input.parent / "no-model", *files.flags).returncode, files.count()) == (3, 3)


def test_a_line_can_be_mended_and_run_again_once_its_row_is_removed(server, batch, files):
    files.write(line("a"), "{", line("c"))
    batch()
    files.output.write_text("".join(json.dumps(row) + "\r\n" for row in files.rows() if not row["error"]), "utf-8-sig")
    files.write(line("a"), line("b"), line("c"))
    prompts(server)
    assert (batch().returncode, prompts(server)) == (0, ["b"])


@pytest.mark.parametrize("other", [[line("a"), line("b", seed=1)], [line("b"), line("a")], [line("a")]])
def test_the_output_of_another_input_is_refused_untouched(batch, files, other):
    files.write(line("a"), line("b"))
    batch()
    files.output.write_bytes(before := files.output.read_bytes() + b'{"id":"ba')
    files.write(*other)
    result = batch()
    assert (result.returncode, files.output.read_bytes()) == (2, before)
    assert "belongs to another input" in result.stderr


@pytest.mark.parametrize("content", [b"my notes", b"a\nb\n", b'{"id":"batch_req_abc","error":null}', b"\xff\xfe\0"])
def test_a_file_that_is_not_an_output_is_refused_untouched(batch, files, content):
    files.write(line("a"))
    files.output.write_bytes(content)
    result = batch()
    assert (result.returncode, files.output.read_bytes()) == (2, content)
    assert "is not a row" in result.stderr


def test_an_output_with_a_row_twice_is_refused(batch, files):
    files.write(line("a"))
    batch()
    files.output.write_bytes(files.output.read_bytes() * 2)
    assert "two rows" in batch().stderr


def test_the_output_cannot_be_the_input_or_a_folder(batch, files):
    files.write(line("a"))
    files.output.symlink_to(files.input)
    assert "both the input and the output" in batch().stderr
    files.output = files.input.parent
    assert "not a plain file" in batch().stderr


def test_an_output_in_a_ray_jobs_working_folder_is_refused(server, batch, files, tmp_path, monkeypatch):
    working = tmp_path / "session_1" / "runtime_resources" / "working_dir_files" / "_ray_pkg_1"
    working.mkdir(parents=True)
    monkeypatch.chdir(working)
    files.write(line("a"))
    lasting = files.output
    for files.output in ("results/out.jsonl", working / "out.jsonl", "file://out.jsonl"):
        result = batch()
        assert (result.returncode, "a folder that Ray deletes" in result.stderr) == (2, True)
    assert (server.bodies, list(working.iterdir())) == ([], [])
    files.input, files.output = files.input.rename(working / "in.jsonl").name, lasting
    assert (batch().returncode, files.texts()) == (0, ["A"])


@pytest.mark.parametrize("change", ["removed", "replaced", "appended to"])
def test_a_run_stops_if_its_output_is_changed_under_it(server, batch, files, change):
    def meddle(body):
        if body["prompt"] == "b":
            rows = files.output.read_bytes()
            if change != "appended to":
                files.output.unlink()
            if change != "removed":
                with files.output.open("ab") as file:
                    file.write(rows)
        return shout(body)

    server.routes[COMPLETIONS] = meddle
    files.write(line("a"), line("b"))
    result = batch("--concurrency", 1)
    assert (result.returncode, "by another program" in result.stderr) == (1, True)


@pytest.mark.parametrize("lines_after", [2, 5])
def test_a_run_does_not_succeed_if_its_input_is_cut_or_grows_under_it(server, batch, files, lines_after):
    lines = [line(name, padding="x" * 2**18) for name in "abcde"]  # Longer than what is read ahead.

    def meddle(body):
        if body["prompt"] == "a":
            files.write(*lines[:lines_after])
        return shout(body)

    server.routes[COMPLETIONS] = meddle
    files.write(*lines[:4])
    result = batch("--concurrency", 1)
    assert (result.returncode, "changed during this run" in result.stderr) == (1, True)
    assert (batch().returncode, files.texts()) == (0, list("ABCDE"[:lines_after]))
