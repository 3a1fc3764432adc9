import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from lockstep.workers.errors import DigestMismatchError, ModelError
from lockstep.workers.loading.hub import identify_weights, pin
from tests import oracle
from tests.workers.corrupting import CORRUPTED_POSITION, CORRUPTED_RANK
from tests.workers.driving import LoneRank, group_of, request, worker_config

PROMPT = list(range(20))

each_backend = pytest.mark.parametrize("backend", ["cpu", "reference"])


@each_backend
@pytest.mark.parametrize("index", [0, 1])
def test_a_corrupt_table_stops_a_step_before_any_of_the_model_runs(nine_heads, backend, index):
    with LoneRank(worker_config(nine_heads, backend=backend)) as rank:
        rank.submit([request("a", PROMPT, 5), request("b", PROMPT[::-1], 5)])
        watch, loaded = rank.runner.context.watch, rank.runner.context.watch.progress
        rank.run(rank.scheduler.plan())
        operations, plan = watch.progress, rank.scheduler.plan()
        rank.runner.backend.tables.array[0, plan.slots[1], index] += 1
        with pytest.raises(DigestMismatchError, match=f"at step 1 .* not {plan.digest:016x}"):
            rank.runner.launch(plan)
        assert watch.progress == operations > loaded


def test_a_checkpoint_that_was_overwritten_since_the_start_is_refused(tmp_path):
    oracle.save_random_llama(tmp_path)
    worker = worker_config(tmp_path, weights=identify_weights(pin(str(tmp_path))))
    with LoneRank(worker):
        tensors = load_file(tmp_path / "model.safetensors")
    save_file({name: -values for name, values in tensors.items()}, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match="not the checkpoint that the server started with"):
        LoneRank(worker)


def test_a_group_with_a_corrupt_table_is_rebuilt_and_its_tokens_are_unchanged(nine_heads):
    worker = worker_config(nine_heads, runner_cls="tests.workers.corrupting:CorruptingRunner")
    with group_of(2, worker) as group:
        before = group.status()
        (interrupted,), (undisturbed,) = (
            group.generate([request(name, PROMPT, CORRUPTED_POSITION, salt=name, seed=7, logprobs=2)]) for name in "ab"
        )
        after = group.status()
    (incident,) = after.incidents
    assert incident.kind == "digest"
    assert incident.cause.startswith(f"rank {CORRUPTED_RANK}: ") and "block tables digest to" in incident.cause
    assert (after.state, after.epoch, after.recoveries) == ("ready", before.epoch + 1, 1)
    assert len(interrupted.tokens) == CORRUPTED_POSITION
    assert interrupted == undisturbed


@each_backend
@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_a_request_that_meets_nan_fails_alone_and_leaves_nothing_behind(tmp_path, backend, dtype):
    model, poison = oracle.save_random_llama(tmp_path), 200
    tensors = load_file(model / "model.safetensors")
    tensors["model.embed_tokens.weight"][poison] = np.nan
    save_file(tensors, model / "model.safetensors")

    def healthy(name):
        return request(name, PROMPT, 10, salt=name, seed=1, logit_bias={poison: -100})

    with LoneRank(worker_config(model, backend=backend, dtype=dtype), num_blocks=4) as rank:
        (before,) = rank.generate([healthy("before")])
        failed, beside = rank.generate([request("poisoned", [poison, *PROMPT], 10), healthy("beside")])
        (after,) = rank.generate([healthy("after")])
    assert (failed.tokens, failed.error.kind) == ([], "failed")
    assert len(before.tokens) == 10
    assert beside.tokens == after.tokens == before.tokens


@each_backend
def test_a_slot_keeps_nothing_of_its_last_request(nine_heads, backend):
    plain = {"prompt": PROMPT[:5], "max_tokens": 10, "seed": 3}
    with LoneRank(worker_config(nine_heads, backend=backend, max_num_seqs=1)) as rank:
        first, biased, again = rank.generate(
            [
                request("first", **plain),
                request("biased", PROMPT, 30, logit_bias={9: 100}, presence_penalty=2, top_k=3, logprobs=4),
                request("again", **plain),
            ]
        )
    assert biased.tokens == [9] * 30
    assert again == first
