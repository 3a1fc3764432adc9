import asyncio

from lockstep.cluster.controller.outbox import Outbox
from lockstep.cluster.controller.requests import RequestRecord
from lockstep.cluster.protocol.request import Output, RequestError
from lockstep.workers.protocol.sampling import Logprobs


def output(name, position, **others):
    return Output(name, position, [position], [Logprobs(-position, [], [])], **others)


def sent_by(period_s, *steps, linger_s=0):
    """A step is a list of outputs, or the id of a request that is cancelled."""

    async def run():
        sent, requests = [], {name: RequestRecord(None, 0.0) for name in "ab"}
        outbox = Outbox(period_s, requests, sent.append)
        outbox.flush()
        for step in steps:
            requests.pop(step) if isinstance(step, str) else outbox.put(step)
        await asyncio.sleep(linger_s)
        return sent

    return asyncio.run(run())


def test_the_first_and_last_outputs_go_at_once_and_those_between_are_joined():
    steps = [output("a", 5), output("b", 1)], [output("a", 6), output("b", 2)], [output("a", 7, finish_reason="stop")]
    logprobs = [Logprobs(-6, [], []), Logprobs(-7, [], [])]
    assert sent_by(60, *steps) == [steps[0], [Output("a", 6, [6, 7], logprobs, "stop")]]


def test_held_tokens_come_before_an_error():
    failure = Output("a", 7, [], error=RequestError("unavailable", "gone"))
    assert sent_by(60, [output("a", 5)], [output("a", 6)], [failure])[1] == [output("a", 6), failure]


def test_held_tokens_go_out_even_if_no_step_follows_but_not_those_of_a_cancelled_request():
    first, second = ([output("a", position), output("b", position)] for position in (1, 2))
    assert sent_by(0.2, first, second, "b", linger_s=0.5) == [first, [output("a", 2)]]


def test_nothing_is_held_without_a_period():
    steps = [[output("a", position)] for position in range(3)]
    assert sent_by(0, *steps) == steps
