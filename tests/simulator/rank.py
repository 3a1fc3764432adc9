"""A rank that knows only what plans tell it, and reads its KV cache only through its own block tables."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lockstep.cluster.engine.config import EngineConfig
from lockstep.workers.batch import NON_FINITE
from lockstep.workers.errors import DigestMismatchError
from lockstep.workers.layers.rope import first_rotation_row
from lockstep.workers.protocol.attachments import Adapter
from lockstep.workers.protocol.block_tables import BlockTables, blocks_for
from lockstep.workers.protocol.cache_kinds import NULL_STATE, RecurrentState, split_state_entry
from lockstep.workers.protocol.sampling import Logprobs, until_rejected
from lockstep.workers.protocol.steps import NO_ADAPTER, TO_BE_DRAFTED, Admission, StepPlan, StepResult
from tests.simulator.model import (
    FLAKY_ADAPTER,
    NAN,
    Poison,
    attend,
    first_seen,
    logits_of,
    logprobs_of,
    pooled_of,
    sample,
    weights_of,
)

_NONSENSE = 7
CANNOT_LOAD = "a rank cannot load the adapter"


@dataclass
class _Slot:
    admission: Admission
    tokens: list[int]
    poison: Poison | None
    weights: int = 0
    """For the current step. See `weights_of`."""


class Stream(NamedTuple):
    """What a stage hands to the next, for each sequence of a step."""

    tokens: list[list[int]]
    """As the first stage has them."""
    entries: list[list[dict[int, int]]]
    """For each cache group, by position."""


def _join(own: list[list[dict[int, int]]], earlier: list[list[dict[int, int]]]) -> list[list[dict[int, int]]]:
    """Sound stages compute the same entries. Where two differ, the result is wrong."""
    return [
        [
            {at: entry if entry == theirs[at] else attend([entry, theirs[at]], 0) for at, entry in ours.items()}
            for ours, theirs in zip(*groups, strict=True)
        ]
        for groups in zip(own, earlier, strict=True)
    ]


def _drafts_of(plan: StepPlan) -> dict[int, list[int]]:
    return {index: _filled(draft, int(plan.starts[index])) for index, draft in (plan.drafts or {}).items()}


def _filled(draft: list[int], start: int) -> list[int]:
    """The ranks' drafter knows what a greedy sequence mostly does."""
    return [at % 3 if token == TO_BE_DRAFTED else token for at, token in enumerate(draft, start + 1)]


class Rank:
    """One epoch of one rank. `poisons` are keyed by sampling seed, as a rank is not told request ids."""

    def __init__(
        self,
        config: EngineConfig,
        num_blocks: int,
        poisons: Mapping[int, Poison],
        windows: tuple[int | None, ...] = (None,),
        rope_switch: int | None = None,
        states: RecurrentState | None = None,
    ) -> None:
        """With `states`, the last of `windows` stands for recurrent state. See `RECURRENT`."""
        width = blocks_for(config.max_model_len, config.block_size)
        self.tables = BlockTables(len(windows), config.max_num_seqs, width)
        self._block_size, self._poisons = config.block_size, poisons
        self._windows = windows[:-1] if states else windows
        self._states = [NAN] * (1 + states.pages_beside(num_blocks, config.block_size)) if states else []
        self._rope_switch = rope_switch
        self._kv = [NAN] * ((num_blocks + 1) * config.block_size)
        self._slots: dict[int, _Slot] = {}
        self._adapters: list[Adapter | None] = [None] * config.max_loras
        """None where a load has failed, or none was made."""
        self._pools = config.pools

    def inherit(self, earlier: "Rank") -> None:
        """Take over the cache of the rank that had this place, and none of its slots or tables."""
        self._kv, self._states = earlier._kv, earlier._states

    def spoil(self) -> None:
        """Put finite nonsense all over the cache."""
        self._kv[:], self._states[:] = [_NONSENSE] * len(self._kv), [_NONSENSE] * len(self._states)

    def tear(self, plan: StepPlan) -> None:
        """Fail part of the way through a step: all that it was to write is nonsense. Or raise `DigestMismatchError`."""
        self._apply(plan)
        size = self._block_size
        for slot, start, count in zip(plan.slots.tolist(), plan.starts.tolist(), plan.counts.tolist(), strict=True):
            for table in self.tables.array[: len(self._windows), slot].tolist():
                for position in range(start, start + count):
                    self._kv[table[position // size] * size + position % size] = _NONSENSE
            if self._states:
                self._states[split_state_entry(int(self.tables.array[-1, slot, 0]))[1]] = _NONSENSE

    def _apply(self, plan: StepPlan) -> int:
        for admission in plan.admissions:
            self.tables.clear(admission.slot)
            poison = self._poisons.get(admission.sampling.seed)
            self._slots[admission.slot] = _Slot(admission, admission.tokens.tolist(), poison)
        for place, adapter in (plan.adapter_loads or {}).items():
            self._adapters[place] = None if adapter.digest == FLAKY_ADAPTER and plan.step % 2 else adapter
        for index, number in enumerate(plan.slots.tolist()):
            slot, place = self._slots[number], plan.adapter_slots[index] if plan.adapter_slots else NO_ADAPTER
            rope = first_rotation_row(self._rope_switch, len(slot.admission.tokens))
            slot.weights = weights_of(rope, None if place == NO_ADAPTER else self._adapters[place])
        self.tables.edit(plan.table_edits)
        digest = self.tables.digest(plan.slots, blocks_for(plan.longest, self._block_size))
        if digest != plan.digest:
            raise DigestMismatchError(f"at step {plan.step} its block tables differ from the controller's")
        return digest

    def forward(self, plan: StepPlan, stream: Stream | None = None) -> tuple[StepResult, Stream]:
        """Compute a stage's part of a step from the `stream` of the one before, or raise `DigestMismatchError`."""
        digest = self._apply(plan)
        slots, starts, ends = plan.slots.tolist(), plan.starts.tolist(), (plan.starts + plan.counts).tolist()
        for slot, position, token in plan.new_tokens.tolist() if plan.new_tokens is not None and not stream else ():
            assert position <= len(self._slots[slot].tokens), f"position {position} is sent out of turn"
            self._slots[slot].tokens[position:] = [token]
        for index, draft in _drafts_of(plan).items():
            self._slots[slots[index]].tokens[starts[index] + 1 :] = draft
        for slot, start, end, tokens in zip(slots, starts, ends, stream.tokens, strict=True) if stream else ():
            self._slots[slot].tokens[start:end] = tokens
        # Every write comes before any read of logits, so two sequences that write one block spoil each other.
        addresses = [self._write(*chunk) for chunk in zip(slots, starts, ends, strict=True)]
        entries = [[{at: self._kv[place] for at, place in group.items()} for group in each] for each in addresses]
        pages = [split_state_entry(entry) for entry in self.tables.array[-1, slots, 0].tolist()] if self._states else []
        assert all(sum(target in pair for pair in pages) == 1 for _, target in pages), "two sequences share a target"
        for index, pair in enumerate(pages):
            entries[index].append(self._recur(self._slots[slots[index]], starts[index], ends[index], *pair))
        used = enumerate(plan.adapter_slots or ())
        failed = {index: CANNOT_LOAD for index, place in used if place != NO_ADAPTER and not self._adapters[place]}
        tokens = [self._slots[slot].tokens[start:end] for slot, start, end in zip(slots, starts, ends, strict=True)]
        result = StepResult(plan.epoch, plan.step, digest, [], {}, [], failed=failed or None)
        return result, Stream(tokens, _join(entries, stream.entries) if stream else entries)

    def run(self, plan: StepPlan, masks: Mapping[int, bytes] | None = None, stream: Stream | None = None) -> StepResult:
        """The same for the last stage, which also samples."""
        result, (_, entries) = self.forward(plan, stream)
        slots, starts, ends = plan.slots.tolist(), plan.starts.tolist(), (plan.starts + plan.counts).tolist()
        drafts, next_drafts = _drafts_of(plan), {}
        if self._pools:
            return self._pool(plan, result, entries)
        for index, samples in enumerate(plan.samples.tolist()):
            slot = self._slots[slots[index]]
            last = ends[index] if samples else min(ends[index], len(slot.admission.tokens) - 1)
            positions, mask = range(starts[index] + 1, last + 1), (masks or {}).get(index)
            if positions.start >= len(slot.admission.tokens):  # Tokens that it has sampled may be computed again.
                positions = positions[-1 - len(drafts.get(index, ())) :]
            tokens, logprobs = self._sample(slot, entries[index], positions, mask)
            if index in drafts:
                tokens = until_rejected(tokens, drafts[index])
            result.tokens.append(tokens)
            if NON_FINITE in tokens:
                result.non_finite.append(index)
            elif tokens and slot.admission.sampling.logprobs is not None:
                result.logprobs[index] = logprobs[: len(tokens)]
            if size := (plan.next_drafts or {}).get(index):
                newest = starts[index] + len(tokens) if index in drafts else ends[index]
                assert self.tables.array[0, slots[index], (newest + size) // self._block_size], "a draft has no block"
                next_drafts[index] = _filled([TO_BE_DRAFTED] * size, newest)
        return replace(result, next_drafts=next_drafts or None)

    def _pool(self, plan: StepPlan, result: StepResult, entries: list[list[dict[int, int]]]) -> StepResult:
        pooled = {}
        for index in np.flatnonzero(plan.samples).tolist():
            logits = logits_of([group[plan.starts[index] + plan.counts[index] - 1] for group in entries[index]])
            if logits == NAN:
                result.non_finite.append(index)
            else:
                pooled[index] = np.array([pooled_of(logits)], np.float32)
        return replace(result, tokens=[[] for _ in entries], pooled=pooled)

    def _write(self, slot_index: int, start: int, end: int) -> list[dict[int, int]]:
        """Compute KV entries from `start` to `end`, and return where each group has those of each position."""
        slot, size, written = self._slots[slot_index], self._block_size, []
        spoilt_at = slot.poison.position if slot.poison and slot.poison.kind == "non_finite" else None
        for table, window in zip(
            self.tables.array[: len(self._windows), slot_index].tolist(), self._windows, strict=True
        ):
            first = first_seen(start, window)
            addresses = {position: table[position // size] * size + position % size for position in range(first, end)}
            context = [self._kv[addresses[position]] for position in range(first, start)]
            for position in range(start, end):
                seen = context[first_seen(position, window) - first :]
                context.append(NAN if position == spoilt_at else attend(seen, slot.tokens[position], slot.weights))
                assert addresses[position] >= size, "the null block is being written"
                self._kv[addresses[position]] = context[-1]
            written.append(addresses)
        return written

    def _recur(self, slot: _Slot, start: int, end: int, source: int, target: int) -> dict[int, int]:
        """Return the state after each position."""
        assert target != NULL_STATE, "the null page is being written"
        after = {}
        state = [] if source == NULL_STATE else [self._states[source]]
        for position in range(start, end):
            after[position] = self._states[target] = attend(state, slot.tokens[position], slot.weights)
            state = [after[position]]
        return after

    def _sample(
        self, slot: _Slot, written: list[dict[int, int]], positions: range, mask: bytes | None
    ) -> tuple[list[int], list[Logprobs]]:
        """Report those of `positions` that are scored or sampled."""
        admitted = len(slot.admission.tokens)
        tokens, logprobs = [], []
        for position in range(max(positions.start, slot.admission.score_from or admitted), positions.stop):
            logits = logits_of([group[position - 1] for group in written])
            if position >= admitted:
                assert position <= len(slot.tokens), f"position {position} is sampled out of turn"
                slot.tokens[position:] = [sample(logits, slot.admission.sampling, position, mask)]
            tokens.append(NON_FINITE if logits == NAN else slot.tokens[position])
            logprobs.append(logprobs_of(logits, tokens[-1]))
        return tokens, logprobs
