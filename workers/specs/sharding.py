"""A rank's part of a whole model, gathered from what its layers declare."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from lockstep.workers.errors import ModelError
from lockstep.workers.layers.slices import Axis, Shard, Slice, Slices, whole
from lockstep.workers.specs.model import ModelSpec


def most_ranks(spec: ModelSpec) -> int:
    return min(
        spec.vocab_size, *(sublayer.most_ranks for layer in spec.distinct_layers for sublayer in layer.sublayers)
    )


def plan_shards(spec: ModelSpec, size: int) -> list[Shard]:
    """Split a model over any number of ranks, up to one for each query head."""
    limit = most_ranks(spec)
    if not 1 <= size <= limit:
        raise ModelError(
            f"--tensor-parallel-size is {size}, but this model has {spec.num_heads} query heads "
            f"to share out: use 1 to {limit}"
        )
    return [Shard(rank, size) for rank in range(size)]


def split_vocabulary(spec: ModelSpec, shard: Shard) -> Axis:
    return shard.split_aligned(spec.vocab_size)


def vocab_widths(spec: ModelSpec, shard: Shard) -> list[int]:
    """Of every rank's slice."""
    return [len(split_vocabulary(spec, replace(shard, rank=rank)).part) for rank in range(shard.size)]


def pooling_slices(spec: ModelSpec) -> Slices:
    """Those of a classifier, in the order of its layers or of its labels."""
    if spec.pooling is None or not spec.is_last_stage:
        return {}
    hidden, table = whole(spec.hidden_size), "embedding" if spec.tied_embeddings else "head"
    rows = {f"{table}:{token}": Axis(spec.vocab_size, range(token, token + 1)) for token in spec.pooling.label_tokens}
    return {role: Slice(row, hidden, quantizable=False, is_counted=False) for role, row in rows.items()} | {
        each.role: Slice(whole(each.outputs), hidden, each.has_bias, quantizable=False)
        for each in spec.pooling.classifier
    }


class ModelSlices:
    """Each layer's slices. The weights that a model has once count as layer 0's."""

    def __init__(self, spec: ModelSpec, shard: Shard) -> None:
        self._spec, self._shard = spec, shard
        by_kind = {layer: layer.slices(spec.hidden_size, shard) for layer in spec.distinct_layers}
        self._layers = [by_kind[layer] for layer in spec.layers]
        self._held = {layer: self._layers[layer] for layer in spec.held_layers}
        self._held[0] = self._held.get(0, {}) | (ends := self._slice_ends())
        self._layers[0] = self._layers[0] | ends

    def __getitem__(self, layer: int) -> Slices:
        return self._layers[layer]

    def __iter__(self) -> Iterator[tuple[str, int, Slice]]:
        """Yield the role, layer and slice of each weight that the spec's stage holds."""
        return ((role, layer, part) for layer, slices in self._held.items() for role, part in slices.items())

    @cached_property
    def parameters(self) -> int:
        return sum(part.size * part.experts for _, _, part in self)

    def _slice_ends(self) -> Slices:
        spec = self._spec
        hidden, vocab = whole(spec.hidden_size), split_vocabulary(spec, self._shard)
        first, last, slices = spec.is_first_stage, spec.is_last_stage, Slices()
        has_head = last and not spec.pooling
        if spec.holds_embedding or (has_head and spec.tied_embeddings):
            slices["embedding"] = Slice(vocab, hidden)
        if first if spec.is_encoder else last:
            slices["final_norm"] = spec.final_norm.slice(hidden)
        if first and spec.learned_positions:
            slices["positions"] = Slice(self._shard.split(spec.max_positions), hidden, quantizable=False)
        if first and spec.token_types:
            slices["token_types"] = Slice(hidden, whole(spec.token_types), quantizable=False)
        if has_head and not spec.tied_embeddings:
            slices["head"] = Slice(vocab, hidden)
        slices |= pooling_slices(spec)
        return slices | (spec.vision.slices(self._shard) if spec.vision and spec.holds_tower else {})
