"""An output never mixes the replies of two models, or of two sets of settings."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests import oracle
from tests.deploy.batch.files import COMPLETIONS, line, shout
from tests.deploy.clients.stand_in import HANG_UP, api_error
from tests.programs import require

RELEASED = Path(__file__).parents[1] / "compatibility" / "0.1.0"
MANUAL = Path(__file__).parents[3] / "docs" / "batch.md"


def lists(server, name="model", **card):
    server.routes["/v1/models"] = (200, {"data": [{"id": name} | card]})


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize(
    ("before", "now", "said"),
    [
        ({}, {"name": "other"}, "the model was model, and is now other"),
        ({"root": "/a"}, {"root": "/b"}, "source was /a, and is now /b"),
        ({"fingerprint": {"weights": "1"}}, {"fingerprint": {"weights": "2"}}, "the weights were 1, and are now 2"),
        (
            {"fingerprint": {"weights": "1"}},
            {"fingerprint": {"weights": "1", "dtype": "float32"}},
            "--dtype was the default, and is now float32",
        ),
    ],
)
def test_a_server_with_another_model_or_other_settings_is_refused(server, batch, files, before, now, said, finished):
    lists(server, **before)
    files.write(line("a"))
    batch()
    files.output.write_bytes(rows := files.output.read_bytes() + b'{"id":"ba')
    files.write(line("a"), "" if finished else line("b"))
    lists(server, **now)
    result = batch()
    assert (result.returncode, files.output.read_bytes(), len(server.bodies)) == (2, rows, 1)
    assert said in result.stderr
    lists(server, **before)
    assert (batch().returncode, files.count()) == (0, 1 if finished else 2)


def test_the_same_weights_resume_under_another_name(server, batch, files):
    for name in ("a", "b"):
        lists(server, name, fingerprint={"weights": "1"})
        files.write(line("a"), line("b") if name == "b" else "")
        assert batch().returncode == 0
    assert files.texts() == ["A", "B"]


@pytest.mark.parametrize(
    ("sign", "name"),
    [(HANG_UP, "model"), (api_error(412, code="fingerprint_changed"), "model"), (api_error(404), "new")],
)
def test_a_run_stops_if_its_server_is_replaced_by_another(server, batch, files, sign, name):
    def answer(body):
        if len(server.bodies) == 2:
            lists(server, name, fingerprint={"weights": "2"})
            return sign
        return shout(body)

    lists(server, fingerprint={"weights": "1"})
    server.routes[COMPLETIONS] = answer
    files.write(line("a"), line("b"))
    result = batch("--concurrency", 1)
    assert (result.returncode, files.count(), "the weights were 1, and are now 2" in result.stderr) == (1, 1, True)


def test_a_server_with_a_seed_gives_each_line_its_own_however_often_the_run_resumes(server, batch, files):
    lists(server, fingerprint={"weights": "1", "seed": "7"})
    lines = [line("a"), line("b"), line("c", seed=5)]
    for count in (1, 2, 3):
        files.write(*lines[:count])
        batch()
    files.output.unlink()
    batch("--concurrency", 1)
    seeds = [body["seed"] for body in server.bodies]
    assert (seeds[:3], len(set(seeds)), seeds[2]) == (seeds[3:], 3, 5)


@pytest.fixture
def released(files):
    """Files of release 0.1.0, whose rows have no fingerprint. They must never be changed."""
    files.input.write_text((RELEASED / "in.jsonl").read_text() + line("new"))
    shutil.copy(RELEASED / "out.jsonl", files.output)
    return files.output.read_bytes()


def test_the_first_releases_output_resumes_with_the_model_that_it_names(server, batch, files, released):
    result = batch()
    assert (result.returncode, files.output.read_bytes()) == (2, released)
    assert f"the model was {oracle.DISTILGPT2}, and is now model" in result.stderr
    lists(server, oracle.DISTILGPT2, fingerprint={"weights": "1"})
    assert (batch().returncode, [body["prompt"] for body in server.bodies]) == (3, ["new"])
    assert files.output.read_bytes().startswith(released)


def test_the_first_releases_output_resumes_for_an_input_with_bytes_that_are_not_text(server, batch, files):
    """A row holds the digest of its line as it was decoded, so decoding may never change."""
    files.input.write_bytes((RELEASED / "windows.in.jsonl").read_bytes() + line("new").encode())
    shutil.copy(RELEASED / "windows.out.jsonl", files.output)
    lists(server, oracle.DISTILGPT2)
    assert (batch().returncode, [body["prompt"] for body in server.bodies]) == (3, ["new"])


@pytest.mark.parametrize(("name", "status"), [("/run1/../run1/final/", 3), ("/run2/final", 2)])
def test_a_folder_in_the_first_releases_output_is_known_by_its_whole_path(server, batch, files, released, name, status):
    files.output.write_bytes(released.replace(oracle.DISTILGPT2.encode(), b"/run1/final"))
    lists(server, name)
    assert batch().returncode == status


def test_the_manuals_recipe_runs_failed_lines_again_and_keeps_the_fingerprints(server, batch, files):
    require("jq")
    (recipe,) = re.findall(r"^jq .*", MANUAL.read_text(), re.MULTILINE)
    files.output = files.output.with_name("replies.jsonl")
    server.routes[COMPLETIONS] = lambda body: api_error(400) if body["prompt"] == "b" else shout(body)
    files.write(line("é"), line("b"))
    assert batch().returncode == 3
    subprocess.run(recipe, shell=True, cwd=files.output.parent, check=True)
    server.routes[COMPLETIONS] = shout
    assert batch("alias").returncode == 2
    assert (batch().returncode, files.texts(), len(server.bodies)) == (0, ["É", "B"], 3)


def test_a_model_of_ones_own_is_known_by_its_files_and_settings(lockstep, files, tmp_path):
    def batch(model, *flags):
        common = ["--tokenizer", oracle.DISTILGPT2, "--device", "cpu", "--backend", "reference", "--seed", 1]
        return lockstep("batch", model, *common, *files.flags, *flags)

    model = oracle.save_random_gpt2(tmp_path / "model", vocab_size=50257)
    files.write(line("a", max_tokens=8))
    assert batch(model).returncode == 0
    moved, rows = shutil.copytree(model, tmp_path / "moved"), files.output.read_bytes()
    files.write(line("a", max_tokens=8), line("b", prompt="a", max_tokens=8))
    for flags in (
        ["--dtype", "float32"],
        ["--quantization", "int8"],
        ["--max-model-len", 99],
        ["--seed", 2],
        ["--chat-template", "{{ messages }}"],
    ):
        result = batch(model, *flags)
        assert (result.returncode, flags[0] in result.stderr, files.output.read_bytes()) == (2, True, rows)
    weights = Path(model) / "model.safetensors"
    content = weights.read_bytes()
    weights.write_bytes(content[:-9] + bytes([content[-9] ^ 1]) + content[-8:])
    assert "the weights were" in batch(model).stderr
    assert batch(moved, "--max-num-seqs", 3, "--no-enable-prefix-caching").returncode == 0
    assert len(set(files.texts())) == 2, "the second start drew the seed of the first again"
