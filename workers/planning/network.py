"""What a token costs on the network between a group's nodes."""

from typing import NamedTuple

from lockstep.workers.layers.experts import Experts
from lockstep.workers.layers.gemma4_layer import Gemma4LayerSpec
from lockstep.workers.layers.layer import LayerSpec
from lockstep.workers.planning.footprint import value_bytes
from lockstep.workers.protocol.config import WorkerConfig
from lockstep.workers.specs.model import ModelSpec
from lockstep.workers.specs.stages import stage_specs


class Traffic(NamedTuple):
    bytes_per_token: int
    """Over all links, in both directions."""
    exchanges: int
    """How many times in a row a step waits for the network."""


def count_traffic(spec: ModelSpec, config: WorkerConfig, nodes: list[list[int]]) -> Traffic:
    """Count the hidden states alone, given the node of each rank of each stage.

    An all-reduce counts as the least that one can take: every node but one sends its sum, and gets the total.
    """
    row_bytes, rows, exchanges = spec.hidden_size * value_bytes(spec, config), 0.0, 0
    for stage, own, before in zip(stage_specs(spec, config), nodes, [nodes[0], *nodes], strict=False):
        if crossing := sum(node != sender for node, sender in zip(own, before, strict=True)):
            rows, exchanges = rows + crossing / len(own), exchanges + 1
        if others := len(set(own)) - 1:
            reduces = stage.is_first_stage + sum(_count_all_reduces(spec.layers[each]) for each in stage.held_layers)
            gathers = int(not stage.is_first_stage)
            rows, exchanges = rows + others * (2 * reduces + gathers), exchanges + reduces + gathers
    return Traffic(round(rows * row_bytes), exchanges)


def _count_all_reduces(layer: LayerSpec) -> int:
    sums_experts_apart = isinstance(layer, Gemma4LayerSpec) and isinstance(layer.feed_forward, Experts)
    return 1 if layer.parallel else len(layer.sublayers) + sums_experts_apart
