"""A copy of the source in which a kernel has been spoiled."""

import shutil
from pathlib import Path

_CHECKOUT = Path(__file__).parents[1]
_CPU_KERNELS = "workers/backends/cpu/kernels"

WRONG_ACTIVATE = (f"{_CPU_KERNELS}/elementwise.py", "else -1.0)", "else -1.1)")
"""SiLU is off by a few percent, so the model still writes fluent text."""
UNCOMPILABLE_ADD_NORM = (f"{_CPU_KERNELS}/rowwise.py", "squares = splat(0)", "squares = splat(open)")
CRASHING_ACTIVATE = (f"{_CPU_KERNELS}/elementwise.py", "at(out, row * out_stride)", "at(out, (row + 1) << 44)")


def plant(folder, *faults):
    """Return `folder`, from which Python then imports a Lockstep with each fault: a file, its old text and the new."""
    for package in ("cluster", "deploy", "lockstep", "workers"):
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(_CHECKOUT / package, folder / package, symlinks=True, ignore=ignored)
    for name, old, new in faults:
        source = (folder / name).read_text()
        assert source.count(old) == 1, f"{name} has changed, so the fault must be planted elsewhere"
        (folder / name).write_text(source.replace(old, new))
    return folder
