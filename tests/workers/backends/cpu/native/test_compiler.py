"""The kernels compiled afresh for a narrower CPU than this one, and then found in the cache on disk."""

import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import pytest
from numba.core.codegen import get_host_cpu_features

import lockstep
from lockstep.workers.backends.cpu.kernels import attention
from lockstep.workers.backends.cpu.native.compiler import made_from
from tests import oracle, planting
from tests.workers.accuracy import (
    FLOAT32_TOLERANCE,
    SIXTEEN_BIT_TOLERANCE,
    largest_error,
    random_prompts,
    scoring_requests,
)
from tests.workers.driving import worker_config

AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c,+sse4a"}
BASELINE = {"NUMBA_CPU_NAME": "generic"}
NARROWER = AVX2 if "+avx512f" in get_host_cpu_features().split(",") else BASELINE
AARCH64 = "aarch64-unknown-linux-gnu"
CHECKOUT = Path(lockstep.__file__).parents[1]

REQUESTS = scoring_requests(random_prompts(211))


def run_elsewhere(folder, workers_to_run, target=NARROWER, source=CHECKOUT):
    (folder / "jobs").write_bytes(pickle.dumps([(worker, REQUESTS) for worker in workers_to_run]))
    subprocess.run(
        [sys.executable, "-m", "tests.workers.backends.cpu.native.elsewhere", folder / "jobs", folder / "report"],
        cwd=source,
        env=os.environ | target | {"XDG_CACHE_HOME": str(folder), "PYTHONPATH": str(CHECKOUT)},
        check=True,
    )
    return pickle.loads((folder / "report").read_bytes())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("elsewhere")


@pytest.fixture(scope="module")
def configs(folder, nine_heads):
    """Between them they use every type of weight and of KV cache."""
    bfloat16 = oracle.save_random_gpt2(folder / "gpt2", dtype="bfloat16")
    return [worker_config(nine_heads, dtype="auto"), worker_config(nine_heads), worker_config(bfloat16)]


@pytest.fixture(scope="module")
def first_run(folder, configs):
    return run_elsewhere(folder, configs)


@pytest.fixture(scope="module")
def baseline_run(tmp_path_factory, configs):
    return run_elsewhere(tmp_path_factory.mktemp("baseline"), configs[:1], BASELINE)


def test_kernels_for_narrower_vectors_match_transformers(first_run, configs):
    assert first_run["panel_columns"] == 16
    for worker, generations in zip(configs, first_run["generations"], strict=True):
        tolerance = FLOAT32_TOLERANCE if worker.dtype == "float32" else SIXTEEN_BIT_TOLERANCE
        assert largest_error(worker.model.name, REQUESTS, generations) < tolerance


def test_a_cpu_that_cannot_multiply_pairs_matches_transformers_too(baseline_run, configs):
    assert largest_error(configs[0].model.name, REQUESTS, baseline_run["generations"][0]) < SIXTEEN_BIT_TOLERANCE


def test_a_second_process_compiles_nothing_even_from_a_copy_of_the_source(first_run, folder, configs, tmp_path):
    second_run = run_elsewhere(folder, configs, source=planting.plant(tmp_path))
    assert first_run["compiler_passes"] > 0
    assert second_run["compiler_passes"] == 0
    assert second_run["generations"] == first_run["generations"]


UPGRADED_AFTER_IMPORT = """
import ctypes, pathlib
from lockstep.workers.backends.cpu.native.compiler import compile_kernel
from lockstep.workers.backends.cpu.kernels import version
path = pathlib.Path(version.__file__)
path.write_text(path.read_text().replace("return 1", "return 200"))
kernel = compile_kernel(version.number, ())
print(ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(kernel.address)(0, 1))
"""


def test_a_process_whose_source_is_upgraded_leaves_no_old_kernel_for_the_new_version(tmp_path):
    source = planting.plant(tmp_path / "source")
    (source / "workers/backends/cpu/kernels/version.py").write_text("def number(thread, threads):\n    return 1\n")
    options = {"cwd": source, "env": os.environ | {"XDG_CACHE_HOME": str(tmp_path)}}
    old, new = (subprocess.check_output([sys.executable, "-c", UPGRADED_AFTER_IMPORT], **options) for _ in range(2))
    assert (int(old), int(new)) == (1, 200)


def test_a_kernel_is_cached_under_all_that_it_is_made_from_and_no_other_kernel():
    names = {name.removeprefix("lockstep.workers.backends.cpu.") for name in made_from(attention.__name__)}
    assert {
        "kernels.softmax",
        "kernels.elementwise",
        "native.vectors",
        "native.host",
        "lockstep.workers.watch",
    } <= names
    assert "kernels.sampler" not in names


def test_the_kernels_also_compile_for_aarch64(first_run, baseline_run):
    """They are not run. This shows that they use nothing of one instruction set, and no routine for float16."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        machine = llvm.Target.from_triple(AARCH64).create_target_machine(opt=1)
    except RuntimeError:
        pytest.skip("this build of llvmlite has no aarch64 target")
    assembly = ""
    for text in baseline_run["modules"] + [text for text in first_run["modules"] if "avx2.pmadd.wd" not in text]:
        assert "llvm.x86" not in text
        module = llvm.parse_assembly(re.sub(r'"(target-cpu|target-features|tune-cpu)"="[^"]*"', "", text))
        module.triple, module.data_layout = AARCH64, str(machine.target_data)
        assembly += machine.emit_assembly(module)
    assert re.search(r"fmla\s+v\d+\.4s", assembly)
    assert not re.search(r"__(extendhf|truncsfhf|gnu_[fh]2[fh])", assembly)
