import os

import psutil
import pytest

from lockstep.workers import resources

V1_UNLIMITED = 9223372036854771712


@pytest.fixture
def cgroups(tmp_path):
    def make(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path, tmp_path / "membership"

    return make


def test_v2_quotas_are_found_on_the_cgroup_and_above_it(cgroups):
    files = {"pod/box/cpu.max": "250000 100000", "pod/cpu.max": "50000 100000", "cpu.max": "max 100000"}
    assert list(resources.cpu_quotas(*cgroups("0::/pod/box", {**files, "other/cpu.max": "1 100"}))) == [2.5, 0.5]


def test_a_cgroup_may_have_a_space_in_its_name(cgroups):
    assert list(resources.cpu_quotas(*cgroups("0::/my jobs", {"my jobs/cpu.max": "200000 100000"}))) == [2]


@pytest.mark.parametrize(("quota", "expected"), [(300000, [3]), (-1, [])])
def test_a_v1_container_finds_its_quota_at_the_root_of_the_mount(cgroups, quota, expected):
    files = {"cpu,cpuacct/cpu.cfs_quota_us": quota, "cpu,cpuacct/cpu.cfs_period_us": 100000}
    membership = "5:cpuset:/docker/abc\n4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc"
    assert list(resources.cpu_quotas(*cgroups(membership, files))) == expected


def test_v2_headroom_counts_private_and_shared_memory_but_not_cached_files(cgroups):
    files = {"box/memory.max": 1000, "box/memory.stat": "anon 300\nfile 650\nshmem 50", "memory.max": "max"}
    assert list(resources.memory_headrooms(*cgroups("0::/box", files))) == [650]


def test_v1_headroom_counts_private_and_shared_memory_but_not_cached_files(cgroups):
    files = {
        "memory/box/memory.limit_in_bytes": 1000,
        "memory/box/memory.stat": "cache 650\nrss 100\nshmem 20\ntotal_cache 650\ntotal_rss 300\ntotal_shmem 50",
        "memory/memory.limit_in_bytes": V1_UNLIMITED,
    }
    assert min(resources.memory_headrooms(*cgroups("3:memory:/box", files))) == 650


def test_a_system_without_cgroups_has_no_limits(tmp_path):
    absent = (tmp_path / "cgroup", tmp_path / "membership")
    assert [*resources.cpu_quotas(*absent), *resources.memory_headrooms(*absent)] == []


@pytest.mark.parametrize(
    ("allowed", "quotas", "expected"), [(16, [], 8), (3, [], 3), (16, [6, 2.5], 2), (16, [0.2], 1)]
)
def test_usable_cores_are_the_least_of_physical_cores_affinity_and_quota(monkeypatch, allowed, quotas, expected):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: 16 if logical else 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(allowed)), raising=False)
    monkeypatch.setattr(resources, "cpu_quotas", lambda: quotas)
    assert resources.usable_cores() == expected


def test_available_memory_is_capped_by_the_tightest_cgroup(monkeypatch):
    monkeypatch.setattr(resources, "memory_headrooms", lambda: [V1_UNLIMITED, 4096])
    assert resources.available_memory_bytes() == 4096
