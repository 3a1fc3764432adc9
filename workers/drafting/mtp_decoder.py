"""An MTP head's forward pass, written against the operations of a back end as the model's is."""

from dataclasses import dataclass

from lockstep.workers.backends.interface import RankContext
from lockstep.workers.decoder.decoder import Decoder
from lockstep.workers.layers.parts import Parts
from lockstep.workers.ops.elementwise import add
from lockstep.workers.ops.interface import Ops
from lockstep.workers.ops.linear import embed, linear
from lockstep.workers.ops.norm import add_norm
from lockstep.workers.ops.operation import Rows
from lockstep.workers.specs.model import ModelSpec
from lockstep.workers.specs.sharding import ModelSlices
from lockstep.workers.weights import WeightSource


@dataclass(frozen=True, kw_only=True)
class MtpContext(RankContext):
    """Its `spec` is the head alone."""

    stored: ModelSpec
    """The model with its head, as the weights are read."""
    model: Decoder

    def load_decoder(self, weights: WeightSource, ops: Ops) -> Decoder:
        return MtpDecoder(self, weights, ops)


class MtpDecoder(Decoder):
    def __init__(self, context: MtpContext, weights: WeightSource, ops: Ops) -> None:
        self._spec, self._ops = spec, _ = context.spec, ops
        self.embedding, self.head = context.model.embedding, context.model.head
        self.vocab_widths = context.model.vocab_widths
        self.given = ops.given_rows(spec.hidden_size)
        index, shard, place = len(context.stored.layers) - 1, context.shard, spec.cache.places[0]
        slices = ModelSlices(context.stored, shard)[index]
        parts = Parts(ops, weights, shard, slices, index, place, context.config.max_model_len, context.rope_switch)
        self._inputs = [
            (spec.final_norm.load(parts, f"mtp_{name}_norm"), parts.matrix(f"mtp_{name}_projection"))
            for name in ("token", "hidden")
        ]
        self._layer = spec.layers[0].load(parts)
        self._final_norm = spec.final_norm.load(parts, "mtp_final_norm")

    def forward(self) -> Rows:
        ops = self._ops
        tokens = ops.all_reduce(ops.run(embed, self.embedding, self._spec.embedding_scale, None))
        terms = [
            ops.run(linear, ops.run(add_norm, x, None, norm)[0], matrix)
            for x, (norm, matrix) in zip((tokens, self.given.read()), self._inputs, strict=True)
        ]
        x, residual = self._layer(ops.run(add, terms[0], terms[1]), None)
        return ops.run(add_norm, x, residual, self._final_norm)[0]
