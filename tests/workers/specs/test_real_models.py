"""Published checkpoints, split over rank processes, against transformers."""

import pytest
from tokenizers import Tokenizer

from tests import oracle
from tests.workers.accuracy import FLOAT32_TOLERANCE, SIXTEEN_BIT_TOLERANCE, measure
from tests.workers.driving import group_of, request, worker_config

PROSE = """The ferry left the harbour a little after six, while the town was still asleep. Marta stood at the rail
with a paper cup of coffee and watched the lighthouse slide past. She had made the crossing every summer as a child,
but twenty years had gone by since the last time, and she was surprised by how small the island looked from the water.

Her grandfather had kept bees there, in eleven white hives behind the chapel. He used to say that a colony is a single
animal whose parts happen to fly, and that you could tell its mood from the sound alone. When he died, a neighbour
promised to look after them. The letter in her pocket said that the neighbour was now too old for the work, that the
roof of the house needed mending before winter, and that somebody from the family really ought to come and decide.

She had taken three days off. On the train she had made a list: call the solicitor, measure the rooms, find out what
the land might fetch. It had seemed a sensible list at the time. But as the engines slowed and the smell of thyme came
over the bay, she found herself wondering whether the old smoker still hung on its nail in the shed, and how long it
would take a person with no experience, and a perfectly good job in the city, to learn how to use it."""

MODELS = [pytest.param(oracle.SMOLLM, id="smollm"), pytest.param(oracle.DISTILGPT2, id="distilgpt2")]
STORED_PARAMETERS = {oracle.SMOLLM: (134_515_008, 2), oracle.DISTILGPT2: (81_912_576, 4)}
"""Each model's parameters, and the bytes that its checkpoint gives to one."""


def prose_tokens(model):
    tokenizer = Tokenizer.from_file(str(oracle.model_folder(model) / "tokenizer.json"))
    return tokenizer.encode(" ".join(PROSE.split())).ids


def assert_weights_are_shared_out(group, model_bytes):
    held = [rank.weight_bytes for rank in group.status().ranks]
    print(f"weight bytes: {held} of {model_bytes}")
    assert held == pytest.approx([model_bytes / len(held)] * len(held), rel=0.06)


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("model", MODELS)
def test_float32_matches_transformers_and_a_rank_holds_only_its_share(model, size):
    tokens = prose_tokens(model)
    parameters, value_bytes = STORED_PARAMETERS[model]
    with group_of(size, worker_config(model, max_num_batched_tokens=64)) as group:
        assert measure(group, model, [tokens[:90], tokens[90:101]]) < FLOAT32_TOLERANCE
        assert_weights_are_shared_out(group, parameters * value_bytes)


@pytest.fixture(scope="module", params=MODELS)
def default_path(request):
    oracle.model_folder(request.param)
    worker = worker_config(request.param, dtype="auto", max_model_len=512, max_num_seqs=16)
    with group_of(2, worker, check_kernels=True) as group:
        assert group.status().failed_kernels == []
        yield request.param, group


def test_the_default_path_stays_close_to_transformers_in_16_bits(default_path):
    model, group = default_path
    tokens = prose_tokens(model)
    assert len(tokens) > 250
    assert measure(group, model, [tokens], max_tokens=32) < SIXTEEN_BIT_TOLERANCE
    assert_weights_are_shared_out(group, STORED_PARAMETERS[model][0] * 2)


def test_a_batch_large_enough_to_be_blocked_changes_no_bit(default_path):
    model, group = default_path
    tokens = prose_tokens(model)

    def sampled(index, salt):
        prompt = tokens[15 * index :][:21]
        return request(f"{salt}{index}", prompt, 8, salt=salt, seed=index, top_p=0.95, top_k=40, logprobs=2)

    together = group.generate([sampled(index, "together") for index in range(14)])
    for index in (0, 13):
        assert group.generate([sampled(index, "alone")]) == [together[index]]
