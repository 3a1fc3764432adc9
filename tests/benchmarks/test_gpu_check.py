import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from benchmarks.gpu_check.part import run_check
from benchmarks.gpu_check.report import Check, MissedTargetError, Setting, held_to
from benchmarks.gpu_check.supervisor import Stage, run_stages

ROOT = Path(__file__).parents[2]
ONLY_FOR_SERVING = ["ray", "fastapi", "grpc", "llguidance", "msgspec", "orjson", "pydantic", "pydantic_settings"]


@pytest.mark.triton
@pytest.mark.timeout(500)
def test_the_rehearsal_passes_without_the_servers_libraries(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({ONLY_FOR_SERVING}))\n")
    (tmp_path / "times.csv").write_text("phase,batch_size,tokens,microseconds\ndecode,1,256,10\n")
    (tmp_path / "products.csv").write_text("m,n,k,a_fp8_us,b_fp8_us,b_fp8_block_us\n1,32,256,7,5,3\n2,32,256,1,1,1\n")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    options = {"cwd": ROOT, "env": os.environ | {"PYTHONPATH": path}, "capture_output": True, "text": True}
    assert "ModuleNotFoundError" in subprocess.run([sys.executable, "-c", "import pydantic"], **options).stderr

    flags = ["--device", "cpu", "--json", tmp_path / "out.json", "--attention-times", tmp_path / "times.csv"]
    flags += ["--product-times", tmp_path / "products.csv"]
    run = subprocess.run([sys.executable, "-m", "benchmarks.gpu_check", *flags], **options)

    assert run.returncode == 0, run.stdout + run.stderr
    checks = {check["name"]: check for check in json.loads((tmp_path / "out.json").read_text())["checks"]}
    assert all(check["ok"] and name in run.stdout for name, check in checks.items())
    assert {"engine with graphs", "two ranks, a kill and a regroup", "under load", "start-up check"} < set(checks)
    assert "the server was not run over HTTP" in run.stdout
    timed = checks["attention time, decode, 1 x 256"]["figures"]
    assert timed["ratio"] == pytest.approx(timed["us"] / 10)
    assert checks["product time, fp8, 1 x 256 by 32"]["figures"]["given_us"] == 5


def test_the_served_product_is_started_and_loses_a_rank(tmp_path, monkeypatch):
    """In this process, as the supervisor would give it an empty cache of kernels."""
    from benchmarks.gpu_check import served  # It imports torch, and parts with a short deadline import this module.

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (result,) = map(run_check, served.checks(Setting("cpu", tmp_path, {}, ExitStack())))
    assert (result.error, result.figures["ranks"], result.figures["backend"]) == (None, 2, "cpu")


def unruly(setting):
    yield Check("raises", lambda: 1 / 0)
    yield Check("crashes", lambda: os._exit(9))
    yield Check("misses", lambda: held_to({"rate": 1}, {"a rate of 2": False}, "NVIDIA H100"))
    yield Check("passes", lambda: {"child": subprocess.Popen(["sleep", "600"]).pid})
    yield Check("hangs", lambda: time.sleep(600))
    yield Check("is never reached", dict)


def orderly(setting):
    yield Check("comes later", dict)


def test_a_run_goes_on_past_an_error_a_crash_and_a_hang_and_leaves_no_process():
    stages = [Stage([f"{__name__}:unruly"], 10), Stage([f"{__name__}:absent", f"{__name__}:orderly"], 60)]
    raises, crashes, misses, passes, hangs, unreached, absent, later = run_stages(stages, "cpu", {})
    assert "ZeroDivisionError" in raises.error
    assert "status 9" in crashes.error
    assert (misses.error, misses.figures) == ("missed: a rate of 2", {"rate": 1})
    assert "deadline" in hangs.error
    assert "not run" in unreached.error
    assert not any(result.ok for result in (raises, crashes, misses, hangs, unreached, absent))
    assert passes.ok and later.ok
    child = passes.figures["child"]
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_a_target_binds_only_on_the_card_that_it_was_set_for():
    assert held_to({"rate": 1}, {"a rate of 2": False}, "NVIDIA A10") == {"rate": 1}
    with pytest.raises(MissedTargetError):
        held_to({"rate": 1}, {"a rate of 2": False}, "NVIDIA H100 80GB HBM3")
