"""What this back end needs of a machine, checked ahead of the errors that torch and Triton would give."""

import ctypes
import os
import shutil

import torch
import triton

from lockstep.workers.errors import ModelError

_OLDEST_DRIVER = {12: 525, 13: 580}
"""By CUDA's major version."""


def check_machine(device_index: int) -> None:
    check_driver(torch.version.cuda, driver_cuda_version())
    if device_index >= (count := torch.cuda.device_count()):
        raise ModelError(
            f"this rank was given GPU {device_index}, but torch finds {count}: "
            f"check nvidia-smi, and CUDA_VISIBLE_DEVICES (now {os.environ.get('CUDA_VISIBLE_DEVICES')!r})"
        )
    major, minor = torch.cuda.get_device_capability(device_index)
    if major < 8:
        raise ModelError(
            f"{torch.cuda.get_device_name(device_index)} has compute capability {major}.{minor}, and the "
            "kernels need 8.0 (Ampere) or later: use --backend reference, which is slow, or a newer GPU"
        )
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        raise ModelError("Triton builds its launcher with a C compiler, and there is none: install gcc, or set CC")


def check_driver(built_for: str | None, driver_runs: int | None) -> None:
    """Compare torch's CUDA version, such as "13.0", with the newest that the driver runs, such as 12040."""
    if built_for is None:
        raise ModelError(
            f"--device cuda was asked for, but torch {torch.__version__} was built without CUDA: "
            "install a CUDA build, or use --device cpu"
        )
    if not driver_runs:
        raise ModelError(
            "--device cuda was asked for, but there is no NVIDIA driver (libcuda.so.1): "
            "install one, or start the container with --gpus all"
        )
    needed, major, minor = int(built_for.split(".")[0]), driver_runs // 1000, driver_runs % 1000 // 10
    if major < needed:
        newer = f"to {_OLDEST_DRIVER[needed]} or later" if needed in _OLDEST_DRIVER else f"for CUDA {needed}"
        raise ModelError(
            f"the NVIDIA driver is too old: it runs CUDA up to {major}.{minor}, and this torch was built for "
            f"{built_for}. Update the driver {newer}, or install a torch that was built for CUDA {major}"
        )


def check_interpreter(dtype: str) -> None:
    if not triton.knobs.runtime.interpret:
        raise ModelError(
            "--backend cuda on --device cpu runs in Triton's interpreter, which is for tests: "
            "set TRITON_INTERPRET=1, or use --backend cpu"
        )
    if dtype == "bfloat16":
        raise ModelError("Triton's interpreter cannot multiply in bfloat16: use --dtype float16 or float32")


def driver_cuda_version() -> int | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value
