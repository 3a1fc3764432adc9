"""An encoder, such as BERT. It differs from a decoder in its embedding, and in where its norms stand."""

from lockstep.workers.decoder.decoder import Decoder
from lockstep.workers.layers.parts import Parts
from lockstep.workers.ops.linear import linear
from lockstep.workers.ops.norm import add_norm
from lockstep.workers.ops.operation import Rows
from lockstep.workers.specs.model import ModelSpec

TOKEN_TYPES = "token types"
"""The step input [tokens, types] that is 1 at each token's type."""


class Encoder(Decoder):
    def _embed(self) -> Rows:
        types = self._ops.run(linear, self._types(), self._type_embedding)
        return self._ops.run(add_norm, super()._embed(), types, self._final_norm)[0]

    def _load_ends(self, ends: Parts) -> None:
        super()._load_ends(ends)
        if self._spec.is_first_stage:
            self._type_embedding = ends.matrix("token_types")
            self._types = self._ops.step_input(TOKEN_TYPES, self._spec.token_types)


def model_class(spec: ModelSpec) -> type[Decoder]:
    return Encoder if spec.is_encoder else Decoder
