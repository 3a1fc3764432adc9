"""What an operator can do about a group that has too little room. Only a flag that would help is named."""

from lockstep.cluster.group.config import GroupConfig


def explain_no_cache(config: GroupConfig, ranks: int) -> str:
    if config.num_blocks_override:
        return f"--num-gpu-blocks-override is {config.num_blocks_override}, too few blocks for any request: raise it"
    if size := config.worker.kv_cache_memory_bytes:
        return f"--kv-cache-memory-bytes is {size}, too small a KV cache for any request: raise it"
    if config.worker.device == "cuda":
        remedy = "raise --tensor-parallel-size, --pipeline-parallel-size or --gpu-memory-utilization"
    else:
        remedy = "free some of the host's memory"
    return f"on {ranks} rank{'s' * (ranks > 1)} the weights leave no room for a KV cache: {remedy}"


def explain_no_seats(resource: str, size: int, each: int, *, total: float, free: float, stages: int = 1) -> str:
    """A group has `size` ranks in all its `stages`, which take `each` of Ray's `resource`."""
    needed = size * each
    remedies = {
        f"add a node with {resource}s": True,
        "lower --tensor-parallel-size": size > stages and total >= each,
        "lower --pipeline-parallel-size": stages > 1 and total >= each,
        "lower --threads-per-rank": each > 1,
        "lower --data-parallel-size if other groups hold the rest": total >= needed,
        "pass --device cpu": resource == "GPU" and not total,
    }
    return (
        f"the group needs {needed} {resource}{'s' * (needed > 1)}, and the Ray cluster has {total:g}, "
        f"of which {free:g} are free: {', or '.join(remedy for remedy, helps in remedies.items() if helps)}"
    )
