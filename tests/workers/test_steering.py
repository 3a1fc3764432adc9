"""Draft tokens and `min_tokens`, on real back ends."""

from dataclasses import replace

import pytest

from lockstep.cluster.engine.config import Speculation
from lockstep.cluster.engine.speculation.ngram import NgramProposer
from tests.workers.driving import LoneRank, request, scheduler_for, worker_config

PROMPT = list(range(20))


@pytest.fixture(scope="module", params=["cpu", "reference"])
def rank(request, nine_heads):
    with LoneRank(worker_config(nine_heads, backend=request.param, block_size=4)) as rank:
        yield rank


def restart(rank, **options):
    rank.scheduler = scheduler_for(rank.runner, 128, **options)


@pytest.mark.parametrize(
    "sampling", [{"temperature": 0}, {"seed": 5, "top_p": 0.9, "repetition_penalty": 1.3, "frequency_penalty": 0.4}]
)
def test_right_and_wrong_drafts_leave_the_tokens_and_logprobs_of_plain_decoding(rank, monkeypatch, sampling):
    each = request("a", PROMPT, 60, logprobs=2, **sampling)
    restart(rank)
    (plain,) = rank.generate([each])
    truth = PROMPT + plain.tokens
    flawed = [token ^ (position % 7 == 0) for position, token in enumerate(truth)]
    monkeypatch.setattr(NgramProposer, "propose", lambda _, tokens: flawed[len(tokens) : len(tokens) + 4])
    restart(rank, speculation=Speculation())
    rank.submit([each])
    outputs = [output for plan in iter(rank.scheduler.plan, None) for output in rank.run(plan)]
    assert [token for output in outputs for token in output.tokens] == plain.tokens
    assert {len(output.tokens) for output in outputs} >= {1, 2, 5}
    logprobs = [one.logprob for output in outputs for one in output.logprobs]
    tolerance = 0 if rank.runner.context.config.backend == "cpu" else 1e-4
    assert logprobs == pytest.approx([one.logprob for one in plain.logprobs], abs=tolerance, rel=0)
    assert rank.scheduler.cache.pool.in_use == 0


@pytest.mark.parametrize("temperature", [0, 1])
def test_an_end_token_waits_for_min_tokens_however_likely_it_is(rank, temperature):
    restart(rank)
    requests = [
        request(str(least), PROMPT, 20, temperature=temperature, logit_bias={9: 100}, min_tokens=least, end_tokens=[9])
        for least in (0, 1, 6)
    ]
    generations = rank.generate([replace(each, stop_token_ids=[9]) for each in requests])
    assert [(len(each.tokens), each.tokens[-1]) for each in generations] == [(1, 9), (2, 9), (7, 9)]
