"""The command: run every part, print a table and JSON, and exit 0 only if every check is ok."""

import argparse
import importlib.util
import json
import signal
import sys
from dataclasses import asdict
from pathlib import Path

from benchmarks.gpu_check.report import table
from benchmarks.gpu_check.supervisor import Stage, run_stages

_SERVED = ["served:checks"] if importlib.util.find_spec("ray") else []

STAGES = {
    # Checks of correctness share the card. Timings have it to themselves.
    "cuda": [
        Stage(
            [
                "kernels:checks_in_bfloat16",
                "kernels:checks_in_float16",
                "engine:checks",
                "engine:checks_of_features",
                "regroup:checks",
                "start_up:checks",
                *_SERVED,
            ],
            ends_by_s=190,
        ),
        Stage(["attention_times:checks"], ends_by_s=245),
        Stage(["serving:checks"], ends_by_s=340),
        Stage(["large_rank:checks"], ends_by_s=415),
        Stage(["baseline:checks"], ends_by_s=465),
    ],
    # The times mean nothing here, and each process costs seconds of imports.
    "cpu": [
        Stage(
            [
                "kernels:checks_in_float16 attention_times:checks serving:checks start_up:checks",
                " ".join(["engine:checks regroup:checks large_rank:checks baseline:checks", *_SERVED]),
            ],
            ends_by_s=460,
        ),
    ],
}


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--device", choices=STAGES, default="cuda", help="cpu rehearses the run at toy size")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the JSON here")
    parser.add_argument(
        "--attention-times",
        type=Path,
        metavar="CSV",
        help="times to hold attention to, in the columns phase, batch_size, tokens and microseconds",
    )
    arguments = parser.parse_args()
    if arguments.attention_times and not arguments.attention_times.is_file():
        parser.error(f"--attention-times: there is no file {arguments.attention_times}")
    if arguments.json and not arguments.json.absolute().parent.is_dir():
        parser.error(f"--json: there is no folder {arguments.json.parent}")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # So that the parts are ended too.

    results = run_stages(STAGES[arguments.device], arguments.device, arguments.attention_times)
    checks = [asdict(result) for result in results]
    report = json.dumps({"device": arguments.device, "checks": checks})
    if not _SERVED:
        print("Ray cannot be imported, so the server was not run over HTTP.\n")
    print(table(results), report, sep="\n\n")
    if arguments.json:
        arguments.json.write_text(report + "\n")
    return 0 if all(result.ok for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
