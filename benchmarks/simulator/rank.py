"""A rank that knows only what plans tell it, and reads its KV cache only through its own block tables."""

from collections.abc import Mapping
from dataclasses import dataclass

from benchmarks.simulator.model import NAN, Poison, attend, logprobs_of, sample
from cluster.engine.config import EngineConfig
from workers.batch import NON_FINITE
from workers.block_tables import BlockTables, blocks_for
from workers.errors import DigestMismatchError
from workers.messages import Admission, StepPlan, StepResult
from workers.sampling import Logprobs


@dataclass
class _Slot:
    admission: Admission
    tokens: list[int]
    poison: Poison | None


class Rank:
    """One epoch of one rank. `poisons` are keyed by sampling seed, as a rank is not told request ids."""

    def __init__(self, config: EngineConfig, num_blocks: int, poisons: Mapping[int, Poison]) -> None:
        self.tables = BlockTables(1, config.max_num_seqs, blocks_for(config.max_model_len, config.block_size))
        self._block_size, self._poisons = config.block_size, poisons
        self._kv = [NAN] * ((num_blocks + 1) * config.block_size)
        self._slots: dict[int, _Slot] = {}

    def run(self, plan: StepPlan) -> StepResult:
        """Compute one step, or raise `DigestMismatchError`."""
        for admission in plan.admissions:
            self.tables.clear(admission.slot)
            poison = self._poisons.get(admission.sampling.seed)
            self._slots[admission.slot] = _Slot(admission, admission.tokens.tolist(), poison)
        self.tables.edit(plan.table_edits)
        slots, starts, ends = plan.slots.tolist(), plan.starts.tolist(), (plan.starts + plan.counts).tolist()
        digest = self.tables.digest(plan.slots, blocks_for(max(ends), self._block_size))
        if digest != plan.digest:
            raise DigestMismatchError(f"at step {plan.step} its block tables differ from the controller's")
        # Every write comes before any read of logits, so two sequences that write one block spoil each other.
        addresses = [self._write(*chunk) for chunk in zip(slots, starts, ends, strict=True)]
        result = StepResult(plan.epoch, plan.step, digest, [], {}, [])
        for index, samples in enumerate(plan.samples.tolist()):
            slot = self._slots[slots[index]]
            tokens, logprobs = self._pick(slot, addresses[index], starts[index], samples=samples)
            result.tokens.append(tokens)
            if NON_FINITE in tokens:
                result.non_finite.append(index)
            elif tokens and slot.admission.sampling.logprobs is not None:
                result.logprobs[index] = logprobs
        return result

    def _write(self, slot_index: int, start: int, end: int) -> list[int]:
        """Compute KV entries from `start` to `end`, and return where all of the sequence's entries lie."""
        slot, size, table = self._slots[slot_index], self._block_size, self.tables.array[0, slot_index].tolist()
        addresses = [table[position // size] * size + position % size for position in range(end)]
        context = [self._kv[address] for address in addresses[:start]]
        spoilt_at = slot.poison.position if slot.poison and slot.poison.kind == "non_finite" else None
        for position in range(start, end):
            context.append(NAN if position == spoilt_at else attend(context, slot.tokens[position]))
            self._kv[addresses[position]] = context[-1]
        return addresses

    def _pick(
        self, slot: _Slot, addresses: list[int], start: int, *, samples: bool
    ) -> tuple[list[int], list[Logprobs]]:
        admitted, end = len(slot.admission.tokens), len(addresses)
        first = max(start + 1, slot.admission.score_from or admitted)
        tokens, logprobs = [], []
        for position in range(first, (end if samples else min(end, admitted - 1)) + 1):
            entry = self._kv[addresses[position - 1]]
            if position >= admitted:
                assert position == len(slot.tokens), f"position {position} is sampled out of turn"
                slot.tokens.append(sample(entry, slot.admission.sampling.seed, position))
            tokens.append(NON_FINITE if entry == NAN else slot.tokens[position])
            logprobs.append(logprobs_of(entry, tokens[-1]))
        return tokens, logprobs
