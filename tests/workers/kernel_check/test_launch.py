"""The check's own process, and the record of its passes."""

import subprocess
from dataclasses import replace
from unittest import mock

import pytest

from lockstep.workers.kernel_check import passes
from lockstep.workers.protocol.messages import Placement
from lockstep.workers.rank.runner import Runner
from tests import planting
from tests.workers.driving import worker_config

PLACEMENT = Placement(threads=1)


@pytest.fixture
def launches(monkeypatch, tmp_path):
    """No pass is remembered at first."""
    monkeypatch.setattr(passes, "cache_home", lambda: tmp_path / "cache")
    with mock.patch.object(subprocess, "run", wraps=subprocess.run) as run:
        yield run


def test_a_pass_is_remembered_until_something_that_the_kernels_depend_on_changes(small_model, launches):
    config = worker_config(small_model("llama"))
    assert (Runner.check_kernels(config, PLACEMENT), launches.call_count) == ([], 1)
    assert (Runner.check_kernels(replace(config, max_num_seqs=3), PLACEMENT), launches.call_count) == ([], 1)

    launches.return_value = subprocess.CompletedProcess([], 1, b"")
    assert Runner.check_kernels(replace(config, quantization="int8"), PLACEMENT)
    with mock.patch.object(passes, "_describe_cpu", return_value=["another chip"]):
        assert Runner.check_kernels(config, PLACEMENT)
    with mock.patch.object(passes, "_version", return_value="99"):
        assert Runner.check_kernels(config, PLACEMENT)
        assert Runner.check_kernels(config, PLACEMENT), "a failure was remembered as a pass"


def test_a_kernel_that_crashes_is_named_and_takes_only_the_check_with_it(small_model, launches, monkeypatch, tmp_path):
    monkeypatch.chdir(planting.plant(tmp_path, planting.CRASHING_ACTIVATE))
    (failure,) = Runner.check_kernels(worker_config(small_model("llama")), PLACEMENT)
    assert (failure.operation, failure.reason) == ("activate", "it crashed (Segmentation fault)")
