"""The sampling kernel against the reference sampler, transformers' logits processors and the exact distribution."""

import numpy as np
import pytest
import torch
import transformers

from lockstep.workers.backends.cpu.kernels import sampler
from lockstep.workers.backends.cpu.native.program import Program, Team
from lockstep.workers.backends.cpu.native.vectors import padded
from lockstep.workers.backends.host_slots import SLOT_PARAMS, write_params
from lockstep.workers.batch import LOGIT_ROW, NON_FINITE, PACKED_LOGIT_ROW, SAMPLE
from lockstep.workers.ops.sampling import sample_rows
from lockstep.workers.protocol.sampling import (
    MAX_LOGPROBS,
    SamplingParams,
    position_key,
    position_keys,
    sequence_key,
    token_noise,
)
from lockstep.workers.protocol.steps import Admission
from lockstep.workers.watch import Watch

PROMPT, OUTPUT = [1, 2, 2, 5], [5, 7, 7, 7, 0]
POSITION = len(PROMPT + OUTPUT)

SETTINGS = [
    {},
    {"temperature": 0},
    {"temperature": 0.3},
    {"temperature": 5, "top_k": 7},
    {"top_k": 1},
    {"top_p": 0.6},
    {"temperature": 2, "top_p": 0.99},
    {"min_p": 0.1},
    {"temperature": 0.7, "top_k": 40, "top_p": 0.95},
    {"temperature": 1.5, "top_k": 12, "top_p": 0.8, "min_p": 0.05},
    {"repetition_penalty": 1.8},
    {"repetition_penalty": 0.4, "top_k": 5},
    {"logit_bias": {2: 3.0, 3: 4.0, 7: -100.0}, "repetition_penalty": 1.5, "top_p": 0.9},
]
COUNT_PENALTIES = [
    {"frequency_penalty": -1.5},
    {"presence_penalty": 2, "frequency_penalty": 0.5, "repetition_penalty": 1.2, "temperature": 0},
]


def run_kernel(logits, rows, params, tokens, masks=None, threads=2):
    """The padding of the logits and the scratch holds what would win or poison a row if it were read."""
    count, vocab = logits.shape
    stride, samples = padded(vocab), np.zeros(count, SAMPLE)
    laid_out = np.resize(np.array([np.nan, 1e38, np.inf], np.float32), (count, stride))
    laid_out[:, :vocab] = logits
    team = Team(threads, Watch(), 60)
    program = Program(team)
    program.add(
        sampler.sample,
        *(np.array([count]), rows, samples, laid_out, stride, vocab, params, tokens, tokens.shape[1]),
        np.full((2 * threads, stride), 1e38, np.float32),
        np.zeros((2 * threads, stride), np.int32),
        *((np.zeros(1, np.uint32), 0) if masks is None else (masks, masks.shape[1])),
    )
    program.run()
    team.close()
    return samples


def run_reference(logits, rows, params, tokens, masks=None):
    return sample_rows(torch.tensor(logits, dtype=torch.float32), rows, params, tokens, masks)


def keys_of(count):
    seeds = np.array([sequence_key(SamplingParams(seed=seed)) for seed in range(count)])
    return position_keys(seeds, np.full(count, POSITION, np.int32))


def sample(run, logits, *, keys=None, logprobs=-1, scored=False, allowed=None, **settings):
    """Sample for each row of `logits`, in a slot of its own that holds the prompt and the output."""
    count = len(logits)
    params, rows = np.zeros(count, SLOT_PARAMS), np.zeros(count, LOGIT_ROW)
    tokens = np.tile(np.array([*PROMPT, *OUTPUT, 3], np.int32), (count, 1))
    write_params(params[0], Admission(0, tokens[0], len(PROMPT), SamplingParams(**settings), None))
    params[1:] = params[0]
    rows["slot"], rows["position"], rows["scored"], rows["logprobs"] = range(count), POSITION, scored, logprobs
    rows["key"] = keys_of(count) if keys is None else keys
    masks = None
    if allowed is not None:
        rows["masked"] = np.where(allowed.all(1), 0, np.arange(count) + 1)
        masks = np.packbits(np.pad(allowed, ((0, 0), (0, -allowed.shape[1] % 32))), 1, "little").view(np.uint32)
    samples = run(logits, rows, params, tokens, masks)
    if not scored:
        np.testing.assert_array_equal(tokens[:, POSITION], np.maximum(samples["token"], 0))
    return samples


def random_logits(count, vocab):
    """The tokens of the history are made likely, so that penalties decide something."""
    logits = np.random.default_rng(vocab).normal(-4, 2, (count, vocab)).astype(np.float32)
    logits[:, :8] += np.float32(np.log(vocab) / 1.5)
    return logits


def exact_probabilities(logits, frequency_penalty=0, presence_penalty=0, **settings):
    """transformers has a processor for everything but OpenAI's two penalties."""
    given = SamplingParams(**settings)
    history, scores = torch.tensor([PROMPT + OUTPUT] * len(logits)), torch.tensor(logits, dtype=torch.float64)
    if given.logit_bias:
        biases = [[[token], bias] for token, bias in given.logit_bias.items()]
        scores = transformers.SequenceBiasLogitsProcessor(biases)(history, scores)
    scores = transformers.RepetitionPenaltyLogitsProcessor(given.repetition_penalty)(history, scores)
    for token in set(OUTPUT):
        scores[:, token] -= OUTPUT.count(token) * frequency_penalty + presence_penalty
    for warper in (
        transformers.TemperatureLogitsWarper(float(given.temperature or 1)),
        transformers.MinPLogitsWarper(given.min_p),
        transformers.TopKLogitsWarper((given.top_k or logits.shape[1]) if given.temperature else 1),
        transformers.TopPLogitsWarper(given.top_p),
    ):
        scores = warper(history, scores)
    return scores.softmax(1).numpy()


each_sampler = pytest.mark.parametrize("run", [run_kernel, run_reference], ids=["kernel", "reference"])


@pytest.mark.parametrize("settings", SETTINGS + COUNT_PENALTIES, ids=str)
@pytest.mark.parametrize(("count", "vocab"), [(60, 9), (60, 64), (60, 1003), (6, 50257)])
def test_the_kernel_the_reference_and_transformers_processors_pick_the_same(count, vocab, settings):
    logits, logprobs = random_logits(count, vocab), min(vocab, MAX_LOGPROBS)
    got, reference = (sample(run, logits, logprobs=logprobs, **settings) for run in (run_kernel, run_reference))
    waits = -np.log1p(-(token_noise(keys_of(count), vocab) + 0.5) / 2**32)
    np.testing.assert_array_equal(got["token"], (exact_probabilities(logits, **settings) / waits).argmax(1))
    for field in ("token", "top_ids"):
        np.testing.assert_array_equal(got[field], reference[field])
    for field in ("logprob", "top_logprobs"):
        np.testing.assert_allclose(got[field], reference[field], atol=2e-5)


@pytest.mark.parametrize("settings", [*SETTINGS, {"logit_bias": {0: 100.0}}], ids=str)
@pytest.mark.parametrize("vocab", [45, 3001])
def test_only_what_a_mask_allows_is_picked_and_logprobs_ignore_it(vocab, settings):
    rng, logits = np.random.default_rng(0), random_logits(40, vocab)
    allowed = rng.random(logits.shape) < rng.choice([0, 0.02, 0.5, 1], (40, 1))
    allowed[range(40), rng.integers(vocab, size=40)] = True
    got, reference = (
        sample(run, logits, allowed=allowed, logprobs=1, **settings) for run in (run_kernel, run_reference)
    )
    assert allowed[range(40), got["token"]].all()
    np.testing.assert_array_equal(got["token"], reference["token"])
    np.testing.assert_array_equal(got["top_ids"][:, 0], logits.argmax(1))


@pytest.mark.parametrize("threads", [1, 3])
def test_the_rows_of_one_slot_sample_in_turn_whatever_was_guessed(threads):
    logits, params, rows = random_logits(12, 1003), np.zeros(1, SLOT_PARAMS), np.zeros(12, LOGIT_ROW)
    tokens = np.array([PROMPT + [900] * 12], np.int32)
    write_params(params[0], Admission(0, tokens[0], len(PROMPT), SamplingParams(frequency_penalty=2), None))
    rows["position"], rows["logprobs"], rows["key"] = len(PROMPT) + np.arange(12), -1, keys_of(12)
    together = run_kernel(logits, rows, params, tokens.copy(), threads=threads)["token"]
    assert together.tolist() == [run_reference(logits[[i]], rows[[i]], params, tokens)["token"][0] for i in range(12)]


@pytest.mark.parametrize("key", [0, 12345, 2**64 - 1])
def test_a_packed_row_has_the_fields_and_the_key_of_a_record(key):
    (row,) = np.frombuffer(PACKED_LOGIT_ROW.pack(1, 2, 3, 4, -1, position_key(key, 70_000), 5), LOGIT_ROW)
    assert [row[name] for name in ("row", "slot", "position", "scored", "logprobs", "masked")] == [1, 2, 3, 4, -1, 5]
    assert [row["key"].tolist()] == position_keys(np.array([key], np.uint64), np.array([70_000], np.int32)).tolist()


def assert_drawn_from(tokens, probabilities):
    """Pearson's statistic, held to five of its standard deviations. The seeds are fixed, so this cannot flake."""
    counts, expected = np.bincount(tokens, minlength=len(probabilities)), probabilities * len(tokens)
    assert not counts[expected == 0].any()
    assert counts[expected > 15].all()
    common = expected > 5
    statistic = ((counts - expected)[common] ** 2 / expected[common]).sum()
    assert statistic < common.sum() + 5 * np.sqrt(2 * common.sum())


DRAWS = 10_000
KEYS = {
    "seeds": lambda: keys_of(DRAWS),
    "choices": lambda: position_keys(
        np.array([sequence_key(SamplingParams(choice=choice)) for choice in range(DRAWS)]), np.ones(DRAWS, np.int32)
    ),
    "positions": lambda: position_keys(
        np.full(DRAWS, sequence_key(SamplingParams())), np.arange(DRAWS, dtype=np.int32)
    ),
}


@pytest.mark.parametrize("varying", KEYS)
def test_frequencies_follow_the_exact_distribution(varying):
    logits, keys = random_logits(1, 45), KEYS[varying]()
    for settings in ({}, {"temperature": 3, "top_k": 20, "top_p": 0.9}, {"min_p": 0.02, "frequency_penalty": 0.5}):
        tokens = sample(run_kernel, logits.repeat(DRAWS, 0), keys=keys, **settings)["token"]
        assert_drawn_from(tokens, exact_probabilities(logits, **settings)[0])


@pytest.mark.parametrize("varying", KEYS)
def test_neighbouring_draws_are_independent(varying):
    tokens = sample(run_kernel, np.zeros((DRAWS, 8)), keys=KEYS[varying]())["token"]
    assert_drawn_from(tokens[::2] * 8 + tokens[1::2], np.full(64, 1 / 64))


@each_sampler
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1e-40},
        {"temperature": 1e-5},
        {"top_p": 1e-12},
        {"top_p": 1e-300},
        {"min_p": 1},
        {"temperature": 1000, "top_k": 1},
    ],
    ids=str,
)
def test_extreme_settings_give_the_greedy_token(run, settings):
    logits = random_logits(50, 1003)
    np.testing.assert_array_equal(sample(run, logits, **settings)["token"], logits.argmax(1))


@each_sampler
@pytest.mark.parametrize("settings", [{"top_k": 1}, {"top_k": 2}, {"top_p": 0.01}, {"min_p": 1}], ids=str)
def test_tokens_that_tie_at_a_cut_off_all_stay(run, settings):
    logits = np.zeros((100, 235))
    logits[:, [4, 16, 34]] = 1
    assert set(sample(run, logits, **settings)["token"]) == {4, 16, 34}


@each_sampler
def test_the_lowest_id_wins_a_tie(run):
    logits = np.full((1, 35), -5.0)
    logits[:, [17, 18, 34]] = -1
    (sampled,) = sample(run, logits, temperature=0, logprobs=5)
    assert (sampled["token"], sampled["top_ids"][:5].tolist()) == (17, [17, 18, 34, 0, 1])


@each_sampler
@pytest.mark.parametrize("vocab", [15, 16, 17, 33])
@pytest.mark.parametrize("settings", [{}, {"top_k": 1000}, {"top_p": 0.9999999}], ids=str)
def test_every_token_and_no_padding_can_be_drawn(run, vocab, settings):
    assert set(sample(run, np.full((400, vocab), -50.0), **settings)["token"]) == set(range(vocab))


@each_sampler
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("scored", [False, True])
def test_a_row_that_is_not_finite_is_marked_and_its_neighbours_are_untouched(run, value, scored):
    logits = random_logits(6, 35)
    clean = sample(run, logits, scored=scored, logprobs=2, top_p=0.9)
    logits[[0, 2, 4], [0, 16, 34]] = value
    samples = sample(run, logits, scored=scored, logprobs=2, top_p=0.9)
    assert samples["token"][::2].tolist() == [NON_FINITE] * 3
    np.testing.assert_array_equal(samples[1::2], clean[1::2])


@each_sampler
@pytest.mark.parametrize("settings", [{}, {"repetition_penalty": 0.001}, {"scored": True}], ids=str)
def test_the_largest_finite_logits_give_finite_logprobs(run, settings):
    logits = np.full((1, 20), -3e38)
    logits[0, 5] = 3e38
    (sampled,) = sample(run, logits, logprobs=3, **settings)
    assert sampled["token"] == (3 if "scored" in settings else 5)
    assert np.isfinite([sampled["logprob"], *sampled["top_logprobs"]]).all()


@each_sampler
def test_a_scored_token_gets_the_logprob_of_the_model_whatever_the_settings(run):
    logits = random_logits(4, 100)
    samples = sample(run, logits, scored=True, logprobs=0, temperature=0.1, top_k=1, logit_bias={3: -100})
    assert samples["token"].tolist() == [3] * 4
    np.testing.assert_allclose(samples["logprob"], torch.tensor(logits).log_softmax(1)[:, 3], atol=1e-5)
