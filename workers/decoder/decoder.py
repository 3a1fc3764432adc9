"""The decoder that every family runs as, written once against the operations of a back end."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from lockstep.workers.layers.parts import Parts
from lockstep.workers.layers.slices import Shard
from lockstep.workers.ops.elementwise import add, scale, soft_cap
from lockstep.workers.ops.interface import Ops
from lockstep.workers.ops.linear import Table, embed, linear
from lockstep.workers.ops.norm import add_norm
from lockstep.workers.ops.operation import Rows
from lockstep.workers.specs.model import ModelSpec
from lockstep.workers.specs.sharding import ModelSlices, pooling_slices, vocab_widths
from lockstep.workers.weights import WeightSource


class Decoder:
    """One rank's shard of one stage. Every rank holds the whole residual stream, and all-reduces keep it so.

    The stream crosses to the next stage once: each rank sends its `stream_columns`, and that stage gathers them.
    """

    def __init__(
        self,
        spec: ModelSpec,
        shard: Shard,
        max_model_len: int,
        weights: WeightSource,
        ops: Ops,
        layers: Iterable[int] | None = None,
        make_parts: Callable[..., Parts] = Parts,
    ) -> None:
        """Load the stage's ends and the given `layers`: by default, all of its own."""
        self._spec, self._ops = spec, ops
        slices, switch = ModelSlices(spec, shard), spec.rope_switch(max_model_len)

        def parts_of(layer: int) -> Parts:
            place = spec.cache.places[layer]
            return make_parts(ops, weights, shard, slices[layer], layer, place, max_model_len, switch)

        def table(role: str) -> Table:
            return Table(ends.matrix(role, operation=embed), ends.slices[role].outputs.part)

        ends = parts_of(0)
        if spec.holds_embedding:
            self.embedding = table("embedding")
        self._positions = table("positions") if "positions" in ends.slices else None
        indexes = spec.held_layers if layers is None else layers
        self._layers = [spec.layers[index].load(parts_of(index)) for index in indexes]
        if "final_norm" in ends.slices:
            self._final_norm = spec.final_norm.load(ends, "final_norm")
        self.classifier = [ends.read(role) for role in pooling_slices(spec)]
        """Its weights stay on the host, which applies them to the pooled rows."""
        self._load_ends(ends)
        self.vocab_widths = vocab_widths(spec, shard)
        columns = [replace(shard, rank=rank).split(spec.hidden_size).part for rank in range(shard.size)]
        self.stream_columns, self._stream_widths = columns[shard.rank], list(map(len, columns))
        if not spec.is_first_stage:
            self.given = ops.given_rows(len(self.stream_columns))

    def forward(self) -> Rows:
        """Run the back end's current batch, filling the caches. Returns [tokens, hidden size]."""
        ops, spec, x, residual = self._ops, self._spec, self._enter(), None
        for depth, layer in enumerate(self._layers, spec.held_layers.start):
            if depth < spec.image_depths:
                ops.place_images(x, depth)
            x, residual = layer(x, residual)
        if spec.is_last_stage and not spec.is_encoder:
            return ops.run(add_norm, x, residual, self._final_norm)[0]
        return x if residual is None else ops.run(add, x, residual)

    def logits(self, hidden: Rows) -> Rows:
        """Return [rows, vocabulary], whole on every rank."""
        return self._ops.gather_columns(self.own_logits(hidden), self.vocab_widths)

    def own_logits(self, hidden: Rows) -> Rows:
        """Return this rank's columns."""
        ops, spec = self._ops, self._spec
        x = ops.run(linear, hidden, self.head)
        if spec.logit_scale != 1:
            x = ops.run(scale, x, spec.logit_scale)
        if spec.logit_cap is not None:
            x = ops.run(soft_cap, x, spec.logit_cap)
        return x

    def _load_ends(self, ends: Parts) -> None:
        spec, ops = self._spec, self._ops
        if spec.pooling or not spec.is_last_stage:
            return
        if spec.tied_embeddings and spec.holds_embedding and ops.storage(embed) is ops.storage(linear):
            self.head = self.embedding.matrix
        else:
            self.head = ends.matrix("embedding" if spec.tied_embeddings else "head")

    def _enter(self) -> Rows:
        if self._spec.is_first_stage:
            return self._embed()
        return self._ops.gather_columns(self.given.read(), self._stream_widths)

    def _embed(self) -> Rows:
        return self._ops.all_reduce(self._ops.run(embed, self.embedding, self._spec.embedding_scale, self._positions))
