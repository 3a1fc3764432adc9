"""A rank's weights without a back end."""

from lockstep.workers.loading.opening import open_weights
from lockstep.workers.specs.families import read_spec
from lockstep.workers.specs.sharding import experts_with, layers_with, plan_shards, slice_weights
from tests.workers.driving import worker_config


def slices_of(folder, rank=0, ranks=1):
    spec = read_spec(folder)
    return slice_weights(spec, plan_shards(spec, ranks)[rank])


def read_shard(folder, rank=0, ranks=1, threads=1, **options):
    """Return every weight of a shard, by (role, layer, expert)."""
    spec = read_spec(folder)
    source = open_weights(worker_config(folder, **options), spec, plan_shards(spec, ranks)[rank], threads)
    return {
        (role, layer, expert): source.read(role, layer, expert)
        for role in slices_of(folder, rank, ranks)
        for layer in layers_with(spec, role)
        for expert in experts_with(spec, role)
    }


def held_bytes(weight):
    """Count a quantized weight's bytes once its codes are packed."""
    grid, (rows, columns) = weight.grid, weight.values.shape
    codes = rows * (-(-columns // 2) if grid.kind == "int4" else columns)
    return codes + grid.scales.nbytes + (0 if grid.zeros is None else grid.zeros.nbytes)
