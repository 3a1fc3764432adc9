"""The process of one part. See `benchmarks.gpu_check.supervisor`."""

import json
import os
import pkgutil
import sys
import time
import traceback
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import cast

from benchmarks.gpu_check.report import Check, MissedTargetError, Result, Setting
from benchmarks.gpu_check.supervisor import START_AGAIN
from lockstep.workers.protocol.config import Device


def run_check(check: Check) -> Result:
    began, figures, error = time.monotonic(), {}, None
    try:
        figures = check.measure()
    except MissedTargetError as missed:
        figures, error = missed.figures, str(missed)
    except Exception as raised:
        traceback.print_exc()
        error = f"{type(raised).__name__}: {raised}"
    return Result(check.name, error is None, time.monotonic() - began, figures, error)


def _context_is_broken() -> bool:
    torch = sys.modules.get("torch")
    try:
        if torch is not None and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def main(name: str, device: str, folder: str, given: str, log: str, first: str) -> None:
    with Path(log).open("w", buffering=1) as lines, ExitStack() as stack:
        files = {timed: Path(path) for timed, path in json.loads(given).items()}
        setting = Setting(cast(Device, device), Path(folder), files, stack)
        sources = [source if "." in source else f"{__package__}.{source}" for source in name.split()]
        checks = [check for source in sources for check in pkgutil.resolve_name(source)(setting)]
        print(json.dumps([check.name for check in checks]), file=lines)
        for check in checks[int(first) :]:
            result = run_check(check)
            print("ok    " if result.ok else "FAILED", check.name, file=sys.stderr)
            print(json.dumps(asdict(result)), file=lines)
            if not result.ok and _context_is_broken():
                os._exit(START_AGAIN)


if __name__ == "__main__":
    main(*sys.argv[1:])
