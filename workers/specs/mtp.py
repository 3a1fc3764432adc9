"""A multi-token prediction (MTP) head: one more layer, which predicts the token after the next.

It reads the model's last hidden state at a position, and the embedding of the token that follows. Each has a norm, and
one matrix joins them. The embedding and the output head are the model's own.
"""

from dataclasses import dataclass, replace

from lockstep.workers.layers.layer import LayerSpec
from lockstep.workers.layers.slices import Axis, Shard, Slice, Slices, whole
from lockstep.workers.specs.family import Source
from lockstep.workers.specs.model import ModelSpec

MTP_SOURCES = {
    "mtp_token_norm": Source("layers.{layer}.enorm"),
    "mtp_hidden_norm": Source("layers.{layer}.hnorm"),
    "mtp_token_projection": Source("layers.{layer}.eh_proj"),
    "mtp_hidden_projection": Source("layers.{layer}.eh_proj"),
    "mtp_final_norm": Source("layers.{layer}.shared_head.norm"),
}
"""As DeepSeek and GLM store them, in the layer after their last. See `workers.loading.mtp_names` for Qwen."""


@dataclass(frozen=True)
class MtpLayerSpec(LayerSpec):
    """Declares the head's weights. Every rank holds all of the joining matrix, which spares it an exchange."""

    def slices(self, hidden_size: int, shard: Shard) -> Slices:
        assert self.input_norm is not None
        hidden, both = whole(hidden_size), range(2 * hidden_size)
        halves = {"mtp_token_projection": both[:hidden_size], "mtp_hidden_projection": both[hidden_size:]}
        return (
            super().slices(hidden_size, shard)
            | {role: Slice(hidden, Axis(len(both), half), quantizable=False) for role, half in halves.items()}
            | dict.fromkeys(("mtp_token_norm", "mtp_hidden_norm", "mtp_final_norm"), self.input_norm.slice(hidden))
        )


def head_alone(spec: ModelSpec) -> ModelSpec:
    """Describe the head as a model of one layer. That has attention, even among recurrent layers."""
    return replace(spec, layers=(replace(spec.layers[-1], mixer=spec.main_attention),), vision=None, stage=None)


def with_head(spec: ModelSpec) -> ModelSpec:
    """Describe the checkpoint, with the head as its last layer."""
    layers = (*spec.layers, MtpLayerSpec(**vars(head_alone(spec).layers[0])))
    return replace(spec, layers=layers, stage=spec.stage and range(spec.stage.start, len(layers)))
