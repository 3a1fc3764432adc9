"""Pipeline stages with every family and feature, against transformers and peft."""

import numpy as np
import pytest
import transformers

from lockstep.cluster.engine.config import Speculation
from lockstep.workers.planning.footprint import block_bytes
from lockstep.workers.specs.families import TEXT_FAMILIES, read_spec
from tests import oracle, peft_oracle
from tests.images import checkpoints
from tests.images import running as images
from tests.workers import pooling
from tests.workers.accuracy import ALTERNATIVES, FLOAT32_TOLERANCE, largest_error, measure, random_prompts
from tests.workers.adapters.driving import error_from_peft
from tests.workers.drafting.heads import ModelWithHead
from tests.workers.drafting.watching import SMALL_STEPS, TOKENS, drafting_config, plainly
from tests.workers.driving import request, worker_config
from tests.workers.test_expert_parallel import with_whole_experts
from tests.workers.thread_stages import ThreadStages

PROMPTS = random_prompts(211, (1, 17, 40))


def finest_cuts(folder):
    """A stage for each layer that can start one."""
    cuts = []
    for layer in read_spec(folder).layers:
        indexer = getattr(layer.mixer, "indexer", None)
        cuts.append(1 + (cuts.pop() if indexer and indexer.is_shared else 0))
    return cuts


@pytest.mark.parametrize(
    ("family", "size", "backend"),
    [
        *((family, 1 + nth % 2, "cpu") for nth, family in enumerate(TEXT_FAMILIES)),
        ("nemotron_h", 1, "reference"),
        ("gemma3_text", 3, "reference"),
    ],
)
def test_each_family_matches_with_a_stage_for_each_layer(small_model, family, size, backend):
    model = small_model(family)
    again = [request("again", [*PROMPTS[-1][:-2], 5, 6], 2, logprobs=ALTERNATIVES)]
    worker, cuts = worker_config(model, backend=backend, **SMALL_STEPS), finest_cuts(model)
    with ThreadStages(cuts, size, worker, num_blocks=256) as stages:
        assert measure(stages, model, PROMPTS, 3) < FLOAT32_TOLERANCE
        assert largest_error(model, again, generations := stages.generate(again)) < FLOAT32_TOLERANCE
    assert generations[0].cached_tokens >= 16
    assert stages.most_in_flight >= min(3, len(cuts))


def test_a_stage_holds_only_its_own_weights_and_its_share_of_each_block(tmp_path):
    model = oracle.save_random(tmp_path, "gemma3_text", num_hidden_layers=12, layer_types=None)
    worker = worker_config(model)
    with ThreadStages([12], 1, worker) as whole, ThreadStages([6, 6], 1, worker) as halves:
        (one,), embedding_bytes = whole.runners, whole.runners[0].backend.model.embedding.matrix.nbytes
        assert sum(each.backend.weight_bytes for each in halves.runners) == one.backend.weight_bytes + embedding_bytes
        sizes = [block_bytes(each.context.spec, each.context.shard, worker) for each in (one, *halves.runners)]
        assert len(one.context.spec.cache.kinds) > 2 and sizes[0] == 2 * sizes[1] == 2 * sizes[2]
        assert measure(halves, model, PROMPTS, 3) < FLOAT32_TOLERANCE


def test_adapters_match(small_model, tmp_path):
    base = small_model("llama")
    folders = [peft_oracle.save_adapter(tmp_path / str(seed), base, seed) for seed in range(3)]
    with ThreadStages([1, 1], 2, worker_config(base, enable_lora=True, max_loras=2, **SMALL_STEPS)) as stages:
        assert error_from_peft(stages, base, [None, *folders]) < FLOAT32_TOLERANCE


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "gemma3"])
def test_images_match_with_whole_experts_too(tmp_path, family):
    """Qwen's features also enter later layers, and its positions and Gemma's mask hold in every stage."""
    folder = checkpoints.save(tmp_path, family)
    asked = images.request_for("a", images.admitted(folder, images.TWO_PICTURES), 4, score_from=1)
    worker = with_whole_experts(images.with_tower(folder, max_num_batched_tokens=13))
    with ThreadStages(finest_cuts(folder), 2, worker, 512) as stages:
        (generation,) = stages.generate([asked])
    inputs = checkpoints.prepared(checkpoints.processor(folder, family), images.TWO_PICTURES)
    assert images.largest_error(folder, inputs, asked, generation) < FLOAT32_TOLERANCE


@pytest.mark.parametrize(
    ("family", "head"), [("bert", transformers.AutoModelForSequenceClassification), ("qwen3", transformers.AutoModel)]
)
def test_models_that_pool_match(tmp_path, family, head):
    model, seconds = pooling.save_random(tmp_path, family, head), [1, 9, 30] if family == "bert" else None
    worker = pooling.pooling_config(tmp_path, method=None if seconds else "last")
    with ThreadStages([1, 1], 2, worker) as stages:
        found = pooling.pool(stages, worker, PROMPTS, seconds)
    assert np.abs(found - pooling.expected(model, PROMPTS, "last", seconds)).max() < pooling.TOLERANCE


@pytest.mark.parametrize(
    ("family", "size", "backend"),
    [("glm4_moe", 2, "cpu"), ("qwen3_5_moe_text", 1, "cpu"), ("glm4_moe", 1, "reference")],
)
def test_the_mtp_head_in_the_last_stage_drafts_as_it_does_in_torch(tmp_path, family, size, backend):
    reference, worker = ModelWithHead(tmp_path, family), drafting_config(tmp_path, backend=backend)
    asked = [request(str(index), prompt, 9, temperature=0) for index, prompt in enumerate(PROMPTS)]
    with ThreadStages(finest_cuts(tmp_path), size, worker, speculation=Speculation(TOKENS, method="mtp")) as stages:
        assert stages.generate(asked) == plainly(size, worker, asked)
    assert len(stages.drafts) >= 6
    assert [tokens for _, tokens, _ in stages.drafts] == [reference.draft(a, len(b)) for a, b, _ in stages.drafts]


def test_a_model_that_drafts_for_itself_in_the_last_stage_is_always_right(small_model):
    """So the drafter's cache is whole, in blocks that the model has yet to reach too."""
    worker = drafting_config(model := small_model("llama"), model)
    asked = [request(str(index), prompt, 30, seed=index) for index, prompt in enumerate(PROMPTS)]
    with ThreadStages([1, 1], 2, worker, speculation=Speculation(TOKENS, method="draft_model")) as stages:
        assert stages.generate(asked) == plainly(2, worker, asked)
    assert len(stages.drafts) >= 18
    assert all(accepted == len(tokens) for _, tokens, accepted in stages.drafts)


def test_ngram_drafts_change_no_token(small_model):
    worker = worker_config(model := small_model("qwen3_5_text"), max_draft_tokens=TOKENS, **SMALL_STEPS)
    asked = [request(str(seed), [5, 6, 5], 40, seed=seed, logit_bias={5: 14.0, 6: 12.0}) for seed in range(4)]
    with ThreadStages(finest_cuts(model), 1, worker, speculation=Speculation(TOKENS, 1)) as stages:
        assert stages.generate(asked) == plainly(1, worker, asked)
    assert {accepted == len(tokens) for _, tokens, accepted in stages.drafts} == {True, False}
