"""A rank's weights without a back end."""

from safetensors.torch import load_file, save_file

from lockstep.workers.loading.checkpoint import SINGLE_FILE
from lockstep.workers.loading.opening import open_weights
from lockstep.workers.loading.schemes import scheme_for
from lockstep.workers.quantization.params import BITS
from lockstep.workers.specs.families import read_spec
from lockstep.workers.specs.sharding import ModelSlices, plan_shards
from tests.workers.driving import worker_config


def slices_of(folder, rank=0, ranks=1):
    spec = read_spec(folder)
    return ModelSlices(spec, plan_shards(spec, ranks)[rank])


def read_shard(folder, rank=0, ranks=1, threads=1, **options):
    """Return every weight of a shard, by (role, layer, expert)."""
    spec = read_spec(folder)
    source = open_weights(worker_config(folder, **options), spec, plan_shards(spec, ranks)[rank], threads)
    return {
        (role, layer, expert): source.read(role, layer, expert)
        for role, layer, part in slices_of(folder, rank, ranks)
        for expert in part.held_experts
    }


def held_bytes(weight):
    """Count a quantized weight's bytes once its values are packed."""
    quant, (rows, columns) = weight.quant, weight.values.shape
    qweight = rows * (-(-columns // 2) if BITS[quant.kind] == 4 else columns)
    return qweight + sum(part.nbytes for part in (quant.scales, quant.zeros, quant.global_scales) if part is not None)


def assert_held_as_foretold(folder, **options):
    spec, slices = read_spec(folder), slices_of(folder, 1, 2)
    for (role, *place), weight in read_shard(folder, 1, 2, **options).items():
        part = slices[place[0]][role]
        scheme = scheme_for(spec, None, role, part, *place)
        assert (weight.quant and weight.quant.kind) == (scheme and scheme.kind), role
        if scheme:
            assert held_bytes(weight) == scheme.packed_bytes(len(part.ranges[0]), part.ranges[1], part.shape[1]), role


def rewrite(folder, name, change):
    tensors = load_file(folder / SINGLE_FILE)
    tensors[name] = change(tensors.get(name))
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / SINGLE_FILE)
