"""A rank's weights without a back end."""

from lockstep.workers.loading.opening import open_weights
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
        for expert in range(part.experts)
    }


def held_bytes(weight):
    """Count a quantized weight's bytes once its values are packed."""
    quant, (rows, columns) = weight.quant, weight.values.shape
    qweight = rows * (-(-columns // 2) if quant.kind == "int4" else columns)
    return qweight + quant.scales.nbytes + (0 if quant.zeros is None else quant.zeros.nbytes)
