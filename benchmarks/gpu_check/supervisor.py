"""Runs each part in a process of its own, under a deadline, so that no crash or hang costs the others."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu_check.report import Result

START_AGAIN = 75
"""The status of a part that has reported a failure, after which its CUDA context is of no use."""

_POLL_S = 0.1
_EXIT_TIMEOUT_S = 3.0


class Stage(NamedTuple):
    parts: list[str]
    """They run at once. Each is one or more `module:function`, in this package unless the name has a dot."""
    ends_by_s: float
    """From the start of the run, so that time one stage does not use goes to the next."""


class RunningPart:
    """The process writes a line with its checks' names, and then a line with each result."""

    def __init__(self, name: str, device: str, folder: Path, given: dict[str, Path]) -> None:
        self.results: list[Result] = []
        self._name, self._device, self._folder = name, device, folder
        self._arguments = [name, device, str(folder), json.dumps(given, default=str)]
        self._names: list[str] | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._log = folder / "results.jsonl"
        self._launch()

    def finished(self) -> bool:
        """If the process has died in a check, fail that check and go on from the next in a new process."""
        if self._process is not None and (status := self._process.poll()) is not None:
            self.stop()
            if status != START_AGAIN and (status != 0 or self._left()):
                self._fail(f"its process ended with status {status}", self._left()[:1] or [self._name])
            if self._names is not None and self._left():
                self._launch()
        return self._process is None

    def give_up(self) -> None:
        if self._process is not None:
            self.stop()
            self._fail("it had not ended by the deadline", self._left()[:1] or [self._name])
            self._fail("not run: the time was up", self._left() if self._names else [])

    def stop(self) -> None:
        """End the process and any ranks that it started, and take what it reported."""
        process, self._process = self._process, None
        if process is None:
            return
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # A process that is stuck in the driver cannot be killed.
            process.wait(_EXIT_TIMEOUT_S)
        *whole_lines, _ = self._log.read_text().split("\n")
        if whole_lines:
            self._names, *results = map(json.loads, whole_lines)
            self.results += [Result(**result) for result in results]

    def _left(self) -> list[str]:
        return (self._names or [])[len(self.results) :]

    def _fail(self, reason: str, names: list[str]) -> None:
        self.results += [Result(name, False, 0.0, error=reason) for name in names]

    def _launch(self) -> None:
        self._log.write_text("")
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            "TRITON_INTERPRET": "1" if self._device == "cpu" else "0",
            "TRITON_CACHE_DIR": str(self._folder / "triton"),  # Empty, so that a start is timed at its worst.
            "XDG_CACHE_HOME": str(self._folder / "cache"),  # A quantized model would stay in the user's.
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        }
        command = [sys.executable, "-m", "benchmarks.gpu_check.part", *self._arguments]
        self._process = subprocess.Popen(
            [*command, str(self._log), str(len(self.results))],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=sys.__stderr__,
            start_new_session=True,
        )


def run_stages(stages: list[Stage], device: str, given: dict[str, Path]) -> list[Result]:
    began, results = time.monotonic(), []
    for stage in stages:
        with ExitStack() as stack:
            parts = []
            for name in stage.parts:
                folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
                parts.append(RunningPart(name, device, Path(folder), given))
                stack.callback(parts[-1].stop)
            while [part for part in parts if not part.finished()] and time.monotonic() - began < stage.ends_by_s:
                time.sleep(_POLL_S)
            for part in parts:
                part.give_up()
                results += part.results
    return results
