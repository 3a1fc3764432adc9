"""Sampling and scoring, as `workers.protocol.sampling` defines them."""

import math
from typing import Any

from lockstep.workers.backends.cpu.kernels.drawing import bounds, draw, weigh
from lockstep.workers.backends.cpu.kernels.sharing import share
from lockstep.workers.backends.cpu.native.compiler import subroutine
from lockstep.workers.backends.cpu.native.vectors import (
    LANES,
    Pointer,
    all_finite,
    any_at_least,
    at,
    keep_bits,
    keep_first,
    load,
    record_at,
    store,
)
from lockstep.workers.batch import NON_FINITE

_FLOAT_MAX = 3.4e38


def sample(
    thread: int,
    threads: int,
    count: Pointer,
    rows: Pointer,
    samples: Pointer,
    logits: Pointer,
    stride: int,
    vocab: int,
    params: Pointer,
    tokens: Pointer,
    tokens_stride: int,
    scratch: Pointer,
    integers: Pointer,
    masks: Pointer,
    masks_stride: int,
) -> int:
    """Fill `samples` for `rows`, writing samples to `tokens`.

    Each thread has two rows of `scratch` and two of `integers`. A masked row's mask is the row of `masks` with its own
    index. The logits are overwritten.
    """
    work, spare = at(scratch, 2 * thread * stride), at(scratch, (2 * thread + 1) * stride)
    tallies, ids = at(integers, 2 * thread * stride), at(integers, (2 * thread + 1) * stride)
    first, end = share(thread, threads, count[0])
    for index in range(_next_start(rows, first, count[0]), _next_start(rows, end, count[0])):
        row, result, raw = record_at(rows, index), record_at(samples, index), at(logits, index * stride)
        history, slot_params = at(tokens, row.slot * tokens_stride), record_at(params, row.slot)
        if not _is_finite(raw, vocab):
            result.token = NON_FINITE
            if not row.scored:
                history[row.position] = 0  # The step that is already planned must find a real token.
            continue
        if not row.scored:
            adjusted = raw
            if row.logprobs >= 0:
                adjusted = work
                for column in range(0, vocab, LANES):
                    store(work, column, load(raw, column))
            _adjust(adjusted, slot_params, history, row.position, tallies)
            if row.masked:
                _mask(adjusted, vocab, at(masks, index * masks_stride))
            history[row.position] = draw(adjusted, spare, ids, vocab, slot_params, row.key[0], row.key[1])
        result.token = history[row.position]
        if row.logprobs >= 0:
            _report(raw, work, vocab, row.logprobs, result)
    return 0


@subroutine
def _next_start(rows: Pointer, index: int, count: int) -> int:
    """A row's penalties read what the slot's earlier rows sample, so those stay on one thread."""
    while 0 < index < count:
        before = record_at(rows, index - 1)
        if before.scored or before.slot != record_at(rows, index).slot:
            break
        index += 1
    return index


@subroutine
def _mask(logits: Pointer, vocab: int, mask: Pointer) -> None:
    for index in range(0, vocab, LANES):
        store(logits, index, keep_bits(load(logits, index), mask[index // 32] >> index % 32, -math.inf))


@subroutine
def _is_finite(logits: Pointer, vocab: int) -> bool:
    whole, index = vocab & -LANES, 0
    while index < whole and all_finite(load(logits, index)):
        index += LANES
    return index == whole and all_finite(keep_first(load(logits, whole), vocab - whole, 0))


@subroutine
def _adjust(logits: Pointer, params: Any, history: Pointer, length: int, tallies: Pointer) -> None:
    """Apply the bias and the penalties. `tallies` is all zeros, before and after."""
    for index in range(params.bias_count):
        logits[params.bias_ids[index]] += params.bias_values[index]
    if params.repetition_penalty == 1 and params.frequency_penalty == 0 and params.presence_penalty == 0:
        return
    for position in range(length):
        token = history[position]
        tallies[token] = max(tallies[token], 1) + (position >= params.prompt_len)
    for position in range(length):
        token = history[position]
        if tallies[token]:
            generated, logit = tallies[token] - 1, logits[token]
            logit = logit / params.repetition_penalty if logit > 0 else logit * params.repetition_penalty
            logit -= generated * params.frequency_penalty + (generated > 0) * params.presence_penalty
            logits[token] = min(max(logit, -_FLOAT_MAX), _FLOAT_MAX)
            tallies[token] = 0


@subroutine
def _report(logits: Pointer, work: Pointer, vocab: int, wanted: int, result: Any) -> None:
    """Fill in the logprob of `result.token`, and the `wanted` likeliest tokens."""
    floor, highest = bounds(logits, vocab, max(wanted, 1))
    log_total = math.log(weigh(logits, work, vocab, highest, 1.0))
    result.logprob = max(logits[result.token] - highest - log_total, -_FLOAT_MAX)
    ids, best, found = result.top_ids, result.top_logprobs, 0
    for first in range(0, vocab if wanted else 0, LANES):
        if any_at_least(load(logits, first), floor if found < wanted else best[wanted - 1]):
            for token in range(first, min(first + LANES, vocab)):
                if found < wanted or logits[token] > best[wanted - 1]:
                    found = min(found + 1, wanted)
                    place = found - 1
                    while place > 0 and best[place - 1] < logits[token]:
                        ids[place], best[place] = ids[place - 1], best[place - 1]
                        place -= 1
                    ids[place], best[place] = token, logits[token]
    for place in range(wanted):
        best[place] = max(best[place] - highest - log_total, -_FLOAT_MAX)
