"""Has Triton compile each launch for a chip that is not there, exactly as it would for one that is."""

import re
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from lockstep.workers.backends.cuda import kernels
from lockstep.workers.backends.cuda.device import Interpreter
from lockstep.workers.backends.cuda.kernels.tiling import Chip

CHIPS = {
    80: Chip(80, 108, 163 * 1024, native_fp8=False),
    86: Chip(86, 84, 99 * 1024, native_fp8=False),
    89: Chip(89, 128, 99 * 1024, native_fp8=True),
    90: Chip(90, 132, 227 * 1024, native_fp8=True),
    100: Chip(100, 148, 227 * 1024, native_fp8=True),
}


@contextmanager
def compiling_for(chip):
    """Yield the compiled kernels, by hash. Nothing is run, so every output is left as it was."""
    compiled, launch = {}, triton.JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: chip.capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", chip.capability, 32),
    )

    def compile_only(function, *args, warmup, **options):
        kernel = launch(function, *args, warmup=True, **options)
        compiled[kernel.hash] = kernel

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(Interpreter, "chip", chip),
        mock.patch("lockstep.workers.backends.cuda.device.check_interpreter"),
    ):
        yield compiled


def every_kernel():
    """Name each function that the kernels' sources launch on a grid."""
    sources = (path.read_text() for path in Path(kernels.__file__).parent.rglob("*.py"))
    return {name for source in sources for name in re.findall(r"^ +(_\w+)\[.*\]\(", source, re.MULTILINE)}
