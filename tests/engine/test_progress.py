import pytest

from lockstep.cluster.protocol.request import Output
from lockstep.cluster.router.progress import Progress
from tests.engine.rig import Rig, request
from tests.simulator.model import fault_free


@pytest.mark.parametrize(("score_from", "max_tokens"), [(None, 5), (1, 5), (3, 0)])
def test_a_request_that_moves_to_a_new_engine_after_every_output_is_unchanged(score_from, max_tokens):
    original = request(1, prompt=10, max_tokens=max_tokens, score_from=score_from)
    progress, outputs = Progress(original), []
    while not (outputs and outputs[-1].is_last):
        rig = Rig(max_num_batched_tokens=4)
        rig.add(progress.remainder())
        rig.run()
        outputs.append(progress.accept(rig.outputs["1"][0]))
    assert len(outputs) > 1
    assert [token for output in outputs for token in output.tokens] == fault_free(original).tokens
    assert [logprobs for output in outputs for logprobs in output.logprobs] == fault_free(original).logprobs


def test_a_repeat_or_a_gap_adds_nothing():
    progress = Progress(request(1, [1, 2]))
    assert progress.accept(Output("1", 2, [3])) is not None
    assert progress.accept(Output("1", 2, [8])) is None
    assert progress.accept(Output("1", 4, [9])) is None
    remainder = progress.remainder()
    assert (remainder.tokens, remainder.prompt_len, remainder.resumed) == ([1, 2, 3], 2, True)
    assert progress.failure("failed", "").position == 3


def test_cached_tokens_are_those_of_the_first_attempt():
    progress = Progress(request(1))
    progress.accept(Output("1", 6, [3], cached_tokens=4))
    assert progress.accept(Output("1", 7, [3], cached_tokens=0)).cached_tokens == 4


def test_a_new_token_clears_the_strikes_and_a_repeat_does_not():
    progress = Progress(request(1))
    progress.strikes = 2
    progress.accept(Output("1", 5, [3]))
    assert progress.strikes == 2
    progress.accept(Output("1", 6, [3]))
    assert progress.strikes == 0
