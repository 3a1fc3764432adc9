"""The self-test over gloo, and NCCL's abort against a stand-in for torch's process group."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch

from lockstep.workers.collectives.distributed import DistributedCollective, host_store
from lockstep.workers.collectives.nccl import NcclGroup, interface_with
from lockstep.workers.collectives.self_test import Member, SelfTest, SelfTestError, check_members, likely_cause
from lockstep.workers.errors import AbortedError, CollectiveError
from lockstep.workers.watch import Watch

CPU = torch.device("cpu")


@pytest.fixture
def connect():
    store, address = host_store("127.0.0.1")

    def connect(rank, world_size, watch=None, timeout_s=20.0):
        options = {"rank": rank, "world_size": world_size, "watch": watch or Watch(), "timeout_s": timeout_s}
        return DistributedCollective(address=address, own_host="127.0.0.1", device=CPU, **options)

    yield connect
    del store


def test_ranks_that_pass_the_self_test_can_reduce(connect):
    def serve(rank):
        collective = connect(rank, 3)
        return collective, collective.all_reduce(torch.tensor([10.0**rank])).item()

    with ThreadPoolExecutor(3) as ranks:
        collectives, sums = zip(*ranks.map(serve, range(3)), strict=True)
    for collective in collectives:
        collective.close()
    assert sums == (111, 111, 111)


def test_a_rank_that_never_comes_is_named(connect):
    with ThreadPoolExecutor(2) as ranks:
        for attempt in [ranks.submit(connect, rank, 3, timeout_s=2) for rank in (0, 2)]:
            with pytest.raises(CollectiveError, match=r"Present: rank 0 \(127.0.0.1\), rank 2 .* rank 1 died"):
                attempt.result()


def test_an_abort_ends_the_wait_for_a_rank(connect):
    watch = Watch()
    threading.Timer(0.1, watch.set_aborted, [True]).start()
    with pytest.raises(AbortedError):
        connect(0, 2, watch)


def test_data_that_arrives_changed_fails_the_self_test():
    test = SelfTest(0, 2, "a", CPU, Watch(), 1)
    with pytest.raises(SelfTestError, match="the data of rank 1 arrived changed"):
        test.exchange(lambda x: torch.stack([x, x]), lambda x: 2 * x + 1)
    with pytest.raises(SelfTestError, match="came out wrong"):
        test.exchange(lambda x: torch.stack([x, x + 1]), lambda x: x)


def test_ranks_on_one_gpu_or_with_two_versions_of_nccl_are_named():
    first, second = Member("a", "GPU-1", "2.28.9"), Member("a", "GPU-2", "2.28.9")
    with pytest.raises(SelfTestError, match=r"rank 0 \(a, GPU-1\), rank 2 \(a, GPU-1\) have the same GPU"):
        check_members({0: first, 1: second, 2: first})
    with pytest.raises(SelfTestError, match=r"rank 1 has 2\.27\.5"):
        check_members({0: first, 1: second._replace(nccl="2.27.5")})
    check_members(dict.fromkeys(range(2), first._replace(may_share_gpu=True)))


@pytest.mark.parametrize(
    ("host", "stage", "remedy"),
    [("b", "connecting", "NCCL_SOCKET_IFNAME"), ("a", "connecting", "/dev/shm"), ("a", "exchanging data", "P2P")],
)
def test_the_likely_cause_follows_from_where_the_ranks_are_and_how_far_they_got(host, stage, remedy):
    assert remedy in likely_cause({0: Member("a", "GPU-1"), 1: Member(host, "GPU-2")}, stage)


def test_an_address_leads_to_its_interface():
    assert interface_with("127.0.0.1").startswith("lo")
    assert interface_with("not an address") is None


class StuckGroup:
    """As NCCL's with a dead peer: a launch blocks until the abort begins, which ends once the graphs are gone."""

    def __init__(self):
        self.aborting, self.graphs_gone, self.aborted = threading.Event(), threading.Event(), False

    def eager_connect_single_device(self, device):
        pass

    def allreduce(self, tensors, options):
        assert options.asyncOp is False
        assert self.aborting.wait(20)
        raise torch.distributed.DistBackendError("NCCL communicator was aborted")

    def abort(self):
        self.aborting.set()
        self.aborted = self.graphs_gone.wait(20)


@pytest.fixture
def stuck(monkeypatch):
    group, watch = StuckGroup(), Watch()
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(
        torch.distributed.distributed_c10d, "ProcessGroupNCCL", mock.Mock(return_value=group), raising=False
    )
    with mock.patch.dict(os.environ):
        nccl = NcclGroup("127.0.0.1", torch.device("cuda", 0), watch)
    nccl.connect(None, 0, 2, timedelta(seconds=1))
    yield nccl, group, watch
    group.graphs_gone.set()
    nccl.close()


def test_a_step_thread_that_is_blocked_in_a_launch_is_freed_by_an_abort(stuck):
    nccl, _, watch = stuck
    threading.Timer(0.1, watch.set_aborted, [True]).start()
    with pytest.raises(AbortedError):
        nccl.all_reduce(torch.zeros(1))


def test_the_abort_begins_before_the_graphs_go_and_close_sees_it_end(stuck):
    nccl, group, _ = stuck
    nccl.interrupt()
    assert group.aborting.wait(20) and not group.aborted
    with pytest.raises(CollectiveError, match="given up"):
        nccl.all_reduce(torch.zeros(1))
    threading.Timer(0.1, group.graphs_gone.set).start()
    nccl.close()
    assert group.aborted
