"""Pipeline stages as real processes, of which any may die or freeze."""

import os
import re
import signal

import pytest

from lockstep.cluster.controller.local import LocalGroup
from lockstep.cluster.engine.config import Speculation
from lockstep.cluster.group.config import GroupConfig
from lockstep.cluster.text.loading import load_tokenizer
from lockstep.workers.loading.hub import fetch_description, pin
from tests import faulty_runner, oracle
from tests.controller.test_faults import generate_through, outcomes, pids
from tests.controller.test_grammars import PATTERN, TOKENIZER, free, guided
from tests.workers import unchecked
from tests.workers.accuracy import FLOAT32_TOLERANCE, measure, random_prompts
from tests.workers.drafting.watching import TOKENS, drafting_config
from tests.workers.driving import worker_config


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("five_layers")
    return oracle.save_random_llama(folder, num_hidden_layers=5, tie_word_embeddings=True, vocab_size=50_265)


@pytest.fixture(scope="module")
def group(model, flags):
    worker = worker_config(model, max_model_len=256, stage_layers=[2, 2, 1], runner_cls=faulty_runner.NAME)
    config = GroupConfig(worker, size=3, threads_per_rank=1, step_timeout_s=3, tokenizer=pin(TOKENIZER))
    with pytest.MonkeyPatch.context() as patch, LocalGroup(config) as group:
        patch.setattr("lockstep.cluster.engine.recovery.health.SUSTAINED_S", 0)
        yield group


@pytest.fixture(scope="module")
def expected(group, make_requests):
    return outcomes(group.generate(make_requests(1, 2, 3, 4, prompt_len=40, max_tokens=60)))


def test_five_layers_with_tied_embeddings_match_on_three_stages(group, model):
    assert measure(group, model, random_prompts(50_265)) < FLOAT32_TOLERANCE
    assert [rank.stage for rank in group.status().ranks] == [0, 1, 2]
    assert len({rank.table_digest for rank in group.status().ranks}) == 1


@pytest.mark.parametrize(
    ("stage", "blow"), [(0, signal.SIGKILL), (1, signal.SIGKILL), (2, signal.SIGKILL), (1, signal.SIGSTOP)]
)
def test_a_rank_lost_in_any_stage_changes_no_text_and_leaves_its_memory(group, make_requests, expected, stage, blow):
    before, status = pids(group), group.status()
    requests = make_requests(1, 2, 3, 4, prompt_len=40, max_tokens=60)
    assert outcomes(generate_through(group, requests, lambda: os.kill(before[stage], blow))) == expected
    assert [old != new for old, new in zip(before, pids(group), strict=True)] == [each == stage for each in range(3)]
    after = group.status()
    assert after.recoveries == status.recoveries + 1 and after.ranks[stage].weights_kept
    assert after.cache_epoch == status.cache_epoch


def test_a_grammar_holds_beside_a_free_stream(group):
    (alone,) = group.generate([free("alone")])
    first, beside, second = group.generate([guided("a"), free("b"), guided("c", temperature=0.5)])
    decode = load_tokenizer(fetch_description(pin(TOKENIZER))).pipeline.decode
    assert all(re.fullmatch(PATTERN, decode(each.tokens[:-1])) for each in (first, second))
    assert beside.tokens == alone.tokens


def test_two_stages_of_two_ranks_match_and_outlive_a_rank_while_they_draft(worker, make_requests):
    model = worker.model.name
    worker = drafting_config(model, model, max_model_len=256, stage_layers=[1, 1], runner_cls=unchecked.NAME)
    speculation = Speculation(TOKENS, method="draft_model")
    with LocalGroup(GroupConfig(worker, 4, threads_per_rank=1), speculation=speculation) as group:
        assert measure(group, model, random_prompts(211)) < FLOAT32_TOLERANCE
        steps, victim = group.status().steps, pids(group)[2]
        calm = group.generate(make_requests(1, 2, 3, max_tokens=200))
        assert group.status().steps - steps < 200
        requests = make_requests(1, 2, 3, max_tokens=200)
        assert outcomes(generate_through(group, requests, lambda: os.kill(victim, signal.SIGKILL))) == outcomes(calm)
        assert [incident.kind for incident in group.status().incidents] == ["died"]
