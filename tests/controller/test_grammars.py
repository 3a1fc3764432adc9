"""Grammar masks, from the real controller to real rank processes."""

import os
import re
import signal
import threading
from dataclasses import replace

import pytest
from llguidance import LLMatcher

from lockstep.cluster.controller.local import Generation, LocalGroup
from lockstep.cluster.controller.mask_maker import MaskMaker
from lockstep.cluster.group.config import GroupConfig
from lockstep.cluster.protocol.request import Grammar, Request
from lockstep.cluster.text.loading import load_tokenizer
from lockstep.workers.loading.hub import fetch_description, pin
from lockstep.workers.protocol.config import WorkerConfig
from lockstep.workers.protocol.sampling import SamplingParams
from tests import oracle

TOKENIZER = oracle.DISTILGPT2
END = 7
PATTERN = r"(\[[a-c]{2}=[0-9]\]){12}"


@pytest.fixture(scope="module")
def group(tmp_path_factory):
    folder = oracle.save_random_llama(tmp_path_factory.mktemp("llama"), vocab_size=50_265)
    worker = WorkerConfig(pin(str(folder)), max_model_len=256, max_num_seqs=16)
    with LocalGroup(GroupConfig(worker, size=2, tokenizer=pin(TOKENIZER))) as group:
        yield group


@pytest.fixture(scope="module")
def decode():
    return load_tokenizer(fetch_description(pin(TOKENIZER))).pipeline.decode


def free(name, **sampling):
    return Request(name, [50, 60, 70], 3, 100, SamplingParams(seed=3, **sampling), [])


def guided(name, pattern=PATTERN, **sampling):
    grammar = Grammar(LLMatcher.grammar_from_regex(pattern), [END])
    return replace(free(name, **sampling), stop_token_ids=[END], grammar=grammar)


@pytest.fixture(scope="module")
def expected(group):
    return [group.generate([each])[0].tokens for each in (guided("a"), free("b"))]


def test_the_text_follows_the_grammar_and_only_then_ends(group, decode):
    (generation,) = group.generate([guided("a", logit_bias={END: 100})])
    assert re.fullmatch(PATTERN, decode(generation.tokens[:-1]))
    assert (generation.tokens[-1], generation.finish_reason) == (END, "stop")


def test_min_tokens_holds_off_the_end_for_as_long_as_the_grammar_can_go_on(group):
    sampling = {"logit_bias": {END: 100}, "min_tokens": 5, "end_tokens": [END]}
    endless, short = group.generate([guided("a", "[0-9]+", **sampling), guided("b", "[0-9];?", **sampling)])
    assert (len(endless.tokens), len(short.tokens)) == (6, 3)


def test_a_sequence_that_resumes_elsewhere_carries_on_in_its_grammar(group, expected):
    each = guided("a")
    (rest,) = group.generate([replace(each, tokens=each.tokens + expected[0][:17], resumed=True)])
    assert rest.tokens == expected[0][17:]


def test_a_grammar_that_cannot_be_followed_fails_alone(group, expected):
    bad, *others = group.generate([guided("bad", "(a"), guided("a"), free("b")])
    assert bad.error.kind == "bad_grammar" and "grammar" in bad.error.message
    assert [each.tokens for each in others] == expected


@pytest.mark.parametrize("stuck_after", [0, 4])
def test_a_neighbour_finishes_while_a_grammar_is_compiling_or_stuck(group, expected, monkeypatch, stuck_after):
    make, neighbour_done = MaskMaker._make, threading.Event()

    def stuck(self, sequence):
        assert len(sequence.tokens) - 3 != stuck_after or neighbour_done.wait(60)
        return make(self, sequence)

    monkeypatch.setattr(MaskMaker, "_make", stuck)
    generations = {"a": Generation(), "b": Generation()}
    for output in group.stream([guided("a"), free("b")]):
        generations[output.id].add(output)
        if generations["b"].finish_reason:
            neighbour_done.set()
    assert [each.tokens for each in generations.values()] == expected


def test_a_grammar_survives_a_killed_rank(group, expected):
    generations = {"a": Generation(), "b": Generation()}
    for count, output in enumerate(group.stream([guided("a"), free("b")])):
        generations[output.id].add(output)
        if count == 10:
            os.kill(group.status().ranks[1].pid, signal.SIGKILL)
    assert [each.tokens for each in generations.values()] == expected
    assert (group.status().recoveries, group.status().kv_blocks_in_use) == (1, 0)
