"""Runs the check in a child process, unless it has passed on this device before.

A kernel that faults ends its process or poisons its CUDA context, and a CPU rank never needs torch otherwise.
"""

import json
import os
import signal
import subprocess
import sys

from lockstep.workers.backends.interface import RankContext
from lockstep.workers.errors import ModelError
from lockstep.workers.kernel_check.passes import PassRecord
from lockstep.workers.kernel_check.sizes import check_context
from lockstep.workers.protocol.messages import KernelFailure
from lockstep.workers.protocol.wire import encode

OPERATION_TIMEOUT_S = 600
"""Compiling is included."""

_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM)


def check_kernels(context: RankContext) -> list[KernelFailure]:
    """Return the operations that this rank's back end gets wrong, cannot compile or dies in."""
    if context.config.backend == "reference":
        return []
    record = PassRecord(check_context(context))
    if record.exists():
        return []
    failures = _run_child(context)
    if not failures:
        record.save()
    return failures


def _run_child(context: RankContext) -> list[KernelFailure]:
    child = subprocess.run(
        [sys.executable, "-m", "lockstep.workers.kernel_check.child", str(os.getpid())],
        input=encode([context.config, context.placement, context.threads]),
        stdout=subprocess.PIPE,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        start_new_session=True,  # A signal to the server's process group is no verdict on a kernel.
    )
    failures, operation = [], "start-up"
    for event, text in map(json.loads, child.stdout.splitlines()):
        match event:
            case "begun":
                operation = text
            case "failed":
                failures.append(KernelFailure(operation, text))
            case "refused":
                raise ModelError(text)
            case "out of memory":
                raise MemoryError(f"while the kernels were checked: {text}")
            case "ended":
                return failures
    return [*failures, KernelFailure(operation, _describe_death(child.returncode))]


def _describe_death(status: int) -> str:
    if -status in _FROM_OUTSIDE:
        raise ChildProcessError(f"the kernel check was ended by {signal.Signals(-status).name}")
    if -status == signal.SIGALRM:
        return f"it did not finish in {OPERATION_TIMEOUT_S} s"
    return f"it crashed ({signal.strsignal(-status) if status < 0 else f'exit status {status}'})"
