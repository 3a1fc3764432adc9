import json

import pytest

from lockstep.workers.protocol.config import ModelSource, WorkerConfig
from lockstep.workers.protocol.tuning import ANY, Choices
from lockstep.workers.tuning import search
from lockstep.workers.tuning.children import TrialError, run_children
from lockstep.workers.tuning.decisions import DECISIONS, Decision, Step
from tests.workers.backends.cuda.driving import LLAMA


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"num_hidden_layers": 1, "num_key_value_heads": 3}))
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 12, "collective_timeout_s": 20}
    return WorkerConfig(ModelSource(str(tmp_path)), 16, backend="cuda", dtype="float16", **sizes)


def test_every_candidate_is_a_valid_choice():
    for decision in DECISIONS:
        for candidate in decision.candidates:
            assert getattr(Choices(**{decision.name: candidate}), decision.name) == candidate


def test_real_trials_time_a_candidate_that_works_and_drop_one_that_does_not(config, monkeypatch):
    """Torch has no flash kernel for a CPU."""
    steps, lines = (Step(1, 0, 12),), []
    decisions = [
        Decision("flash_from_rows", (None, 1), steps, ("flash attention",)),
        Decision("prefill_tile", ((16, 16, 4, 2),), steps, ("attend",)),
    ]
    monkeypatch.setattr(search, "DECISIONS", decisions)
    tuned = search.Search(config, 1, lines.append).run(search.NAMES)
    assert tuned.card == "no card" and "flash_from_rows" not in tuned.choices
    assert lines[0].startswith("flash_from_rows = 1: dropped, as NotImplementedError")
    assert "times the speed" in lines[1] and lines[1].endswith("kept") == ("prefill_tile" in tuned.choices)


def test_real_ranks_time_their_all_reduces_and_outlive_a_peer(config):
    times = search.time_all_reduces(config, 2, 0, [64, 256])
    assert len(times) == 2 and min(times) > 0


def test_a_child_that_crashes_is_a_failed_trial(tmp_path, monkeypatch):
    (tmp_path / "crashing.py").write_text("import os, sys; sys.stdin.buffer.read(); os.abort()")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(TrialError, match="crashed, with exit status -6"):
        run_children("crashing", [[]])


def test_a_candidate_is_kept_only_if_it_clearly_beats_the_best_so_far(config, monkeypatch):
    seconds = {4: 1.0, 1: 0.99, 2: 0.8, 8: 0.9}

    def answer(module, orders):
        ((tried, _, _, steps),) = orders
        programs = tried.tuning[ANY].get("decode_programs", 4)
        return [[["a card", {"decode_programs": programs}, [], []], [seconds[programs]] * len(steps)]]

    monkeypatch.setattr(search, "run_children", answer)
    found = search.Search(config, 1, print).run(["decode_programs", "narrow_tile", "symmetric_bytes"])
    assert found == ("a card", {"decode_programs": 2})


@pytest.mark.parametrize(
    ("symmetric", "size"), [([1, 1, 3, 1, 1, 1], 2**15), ([2] * 6, 0), (TrialError("it did not give way"), 0)]
)
def test_symmetric_memory_is_used_up_to_the_first_size_at_which_it_loses(config, monkeypatch, symmetric, size):
    def answer(module, orders):
        if module.endswith("step_trial"):
            return [[["a card", {}, [], []], [1.0] * len(orders[0][3])]]
        if orders[0][3] and isinstance(symmetric, Exception):
            raise symmetric
        return [symmetric if orders[0][3] else [2] * 6]

    monkeypatch.setattr(search, "run_children", answer)
    assert search.Search(config, 2, print).run(["symmetric_bytes"]).choices == {"symmetric_bytes": size}
