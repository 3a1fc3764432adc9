"""Weights that a checkpoint keeps elsewhere than its family says: stacked experts, and the two sides of a tie."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from lockstep.workers.errors import ModelError
from lockstep.workers.layers.slices import Shard
from lockstep.workers.loading.stored import FLOATS, StoredTensor
from lockstep.workers.specs.family import Family
from lockstep.workers.specs.model import ModelSpec
from lockstep.workers.specs.sharding import ModelSlices
from lockstep.workers.weights import DTYPES, Array, convert

Tensors = Mapping[str, StoredTensor]

_STACKS = {
    "layers.{layer}.mlp.experts.gate_up_proj": ("expert_gate", "expert_up"),
    "layers.{layer}.mlp.experts.down_proj": ("expert_down",),
}
_COMPARED_ROWS = 256


def with_usual_names(tensors: Tensors, spec: ModelSpec, family: Family) -> Tensors:
    """Add a name for each weight that is stored, but not where `family` looks for it."""
    added = dict(_unstack_experts(tensors, spec, family))
    if spec.tied_embeddings and (head := _find(tensors, family, "head")):
        added[f"{family.names('embedding')[-1]}.weight"] = head  # The last name that is tried.
    return {**added, **tensors}


def stores_another_head(tensors: Tensors, family: Family) -> bool:
    """Tell whether the head is stored, and differs from the embedding by more than a change of type would make it."""
    embedding, head = _find(tensors, family, "embedding"), _find(tensors, family, "head")
    if not (embedding and head and embedding.shape == head.shape and len(head.shape) == 2):
        return False
    if embedding.dtype not in FLOATS or head.dtype not in FLOATS:
        return False
    step = max(1, head.shape[0] // _COMPARED_ROWS)
    first, second = (convert(tensor.map()[::step], DTYPES["float32"]) for tensor in (embedding, head))
    return not np.allclose(first, second, rtol=2**-8, atol=2**-24)


def _find(tensors: Tensors, family: Family, role: str) -> StoredTensor | None:
    return next((tensors[key] for name in family.names(role) if (key := f"{name}.weight") in tensors), None)


def _unstack_experts(tensors: Tensors, spec: ModelSpec, family: Family) -> Iterator[tuple[str, StoredTensor]]:
    """In memory, and so in a saved `state_dict`, transformers has a layer's experts as [experts, outputs, inputs]."""
    slices = ModelSlices(spec, Shard())
    for layer in range(len(spec.layers)):
        for pattern, roles in _STACKS.items():
            name, part = pattern.format(layer=layer), slices[layer].get(roles[0])
            if part is None or not (stack := tensors.get(family.prefix + name) or tensors.get(name)):
                continue
            count, (rows, columns) = part.experts, part.shape
            if stack.shape != (shape := (count, len(roles) * rows, columns)):
                raise ModelError(f"{stack.name} has shape {stack.shape}, but config.json implies {shape}")
            if stack.dtype not in FLOATS:
                raise ModelError(f"{stack.name} is stored as {stack.dtype}, but stacked experts must be floats")
            for expert in range(count):
                for turn, role in enumerate(roles):
                    view = partial(_view, stack, expert, slice(turn * rows, (turn + 1) * rows))
                    yield f"{family.names(role, layer, expert)[0]}.weight", replace(stack, shape=part.shape, open=view)


def _view(stack: StoredTensor, expert: int, rows: slice) -> Array:
    return stack.map()[expert, rows]
