"""How much memory goes to the KV cache. A rank puts what it measures into these sums, and the planner its estimates."""

from lockstep.workers.protocol.block_tables import blocks_for
from lockstep.workers.protocol.cache_layout import BlockDemand
from lockstep.workers.protocol.config import WorkerConfig

UNSEEN_BYTES = 768 * 2**20
"""For the CUDA context, and the cuBLAS kernels and allocator fragments of batch sizes not rehearsed."""
NCCL_BYTES = 1024 * 2**20
"""For NCCL's buffers, which come after the rehearsal."""
NCCL_LINK_BYTES = 256 * 2**20
"""For each further communicator, which joins a rank to one in a neighbouring stage."""

_MAX_DEFAULT_HOST_CACHE_BYTES = 4 * 2**30
_STATES_A_SEQUENCE = 4
"""Its own recurrent state, and snapshots."""


def gpu_reserve_bytes(world_size: int, stages: int = 1) -> int:
    """`world_size` counts the ranks of all stages."""
    communicators = (world_size > stages) + min(2, stages - 1)
    return UNSEEN_BYTES + (NCCL_BYTES + NCCL_LINK_BYTES * (communicators - 1) if communicators else 0)


def gpu_room_bytes(config: WorkerConfig, world_size: int, *, used: int, free: int, total: int) -> int:
    """Return what a rank may add to the `used` bytes that it holds at its peak.

    As in vLLM, the utilization bounds this process alone; but what others hold is not there to be taken.
    """
    allowed = int(total * config.gpu_memory_utilization) - used
    return max(0, min(allowed, free) - gpu_reserve_bytes(world_size, config.stages))


def host_room_bytes(available: int, ranks_on_host: int) -> int:
    """Return one rank's share of the host memory that is `available` once the weights are loaded."""
    return min(_MAX_DEFAULT_HOST_CACHE_BYTES, max(0, available) // 2 // ranks_on_host)


def usable_blocks(config: WorkerConfig, demand: BlockDemand, room: int) -> int:
    """Return a group's pool, given the blocks that its fullest rank has `room` for. One of those is the null block."""
    wanted = config.max_num_seqs * blocks_for(config.max_model_len, config.block_size) * len(demand.kinds)
    if demand.states is not None:
        pages = _STATES_A_SEQUENCE * config.max_num_seqs
        wanted = max(wanted, blocks_for(pages * demand.states.tokens_per_state, config.block_size))
    return max(0, min(room - 1, wanted))
