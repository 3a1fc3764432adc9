from dataclasses import replace

from lockstep.cluster.group.advice import explain_no_cache, explain_no_seats
from lockstep.cluster.group.config import GroupConfig
from lockstep.workers.protocol.config import ModelSource, WorkerConfig

WORKER = WorkerConfig(ModelSource("m"), 64)


def flags_in(text):
    return [word.strip(",") for word in text.split() if word.startswith("--")]


def test_a_group_without_a_cache_names_only_the_flags_that_decide_its_size():
    def flags(blocks=None, **worker):
        return flags_in(explain_no_cache(GroupConfig(replace(WORKER, **worker), num_blocks_override=blocks), 1))

    assert flags() == []
    assert flags(device="cuda") == ["--tensor-parallel-size", "--pipeline-parallel-size", "--gpu-memory-utilization"]
    assert flags(device="cuda", kv_cache_memory_bytes=1) == ["--kv-cache-memory-bytes"]
    assert flags(1, kv_cache_memory_bytes=1) == ["--num-gpu-blocks-override"]


def test_a_group_without_seats_names_only_the_flags_that_could_make_room():
    assert flags_in(explain_no_seats("GPU", 2, 1, total=0, free=0)) == ["--device"]
    assert flags_in(explain_no_seats("GPU", 2, 1, total=1, free=1)) == ["--tensor-parallel-size"]
    assert flags_in(explain_no_seats("GPU", 1, 1, total=1, free=0)) == ["--data-parallel-size"]
    assert flags_in(explain_no_seats("CPU", 1, 8, total=4, free=4)) == ["--threads-per-rank"]
    assert flags_in(explain_no_seats("GPU", 2, 1, total=1, free=1, stages=2)) == ["--pipeline-parallel-size"]
