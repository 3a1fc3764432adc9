from lockstep.cluster.engine.config import Speculation
from lockstep.cluster.engine.speculation.ngram import NgramProposer
from tests.engine.rig import Rig, request

LOOKUP = Speculation(tokens=4, shortest_match=2, longest_match=3, max_sequences=2)


def test_the_draft_follows_the_latest_of_the_longest_matches():
    assert NgramProposer(LOOKUP).propose([1, 2, 3, 40, 41, 9, 2, 3, 50, 51, 1, 2, 3]) == [40, 41]
    assert NgramProposer(LOOKUP).propose([1, 2, 3, 40, 41, 9, 2, 3, 50, 51, 7, 2, 3]) == [50, 51]
    assert NgramProposer(LOOKUP).propose([1, 2, 3, 40, 41, 7, 3]) == []


def test_a_copy_is_followed_and_drafted_further_after_a_hit():
    proposer, tokens = NgramProposer(LOOKUP), [*range(20), 0, 1]
    assert proposer.propose(tokens) == [2, 3]
    tokens += [2, 3, 4]
    proposer.learn(2, 2, len(tokens))
    assert proposer.propose(tokens) == [5, 6, 7, 8]


def test_drafting_dies_down_while_it_only_misses():
    proposer, tokens, proposed = NgramProposer(LOOKUP), [1, 2] * 4, []
    for _ in range(200):
        if draft := proposer.propose(tokens):
            proposer.learn(len(draft), 0, len(tokens) + 1)
        proposed.append(len(draft))
        tokens.append(tokens[-2])
    assert 0 < sum(proposed[100:]) <= 7


def test_a_text_that_repeats_takes_fewer_steps_and_stays_the_same():
    rig = Rig(speculation=LOOKUP)
    rig.run_alone(request(1, max_tokens=50, temperature=0))
    assert len(rig.steps) < 50
    assert rig.pool.in_use == 0


def test_a_large_batch_does_not_draft():
    rig, requests = Rig(speculation=LOOKUP), [request(number, max_tokens=30, temperature=0) for number in (1, 2, 3)]
    rig.add(*requests)
    rig.run()
    rig.assert_answered(*requests)
    assert len(rig.steps) == 30
