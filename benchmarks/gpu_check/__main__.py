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

_GIVEN = {
    "attention": "columns phase, batch_size, tokens and microseconds",
    "product": "columns m, n, k, and SERVER_FORMAT_us",
    "expert": "columns hidden, experts, routing, tokens, and SERVER_FORMAT_us",
    "latent": "columns heads, batch_size, tokens and microseconds",
}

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
                "layouts:checks",
                "start_up:checks",
                *_SERVED,
            ],
            ends_by_s=190,
        ),
        Stage(["attention_times:checks sampler_times:checks"], ends_by_s=245),
        Stage(["serving:checks"], ends_by_s=330),
        Stage(["serving:checks_in_fp8"], ends_by_s=400),
        Stage(["matmul_times:checks"], ends_by_s=470),
        Stage(["large_rank:checks"], ends_by_s=535),
        Stage(["baseline:checks"], ends_by_s=580),
    ],
    # The times mean nothing here, and each process costs seconds of imports.
    "cpu": [
        Stage(
            [
                "kernels:checks_in_float16 attention_times:checks sampler_times:checks start_up:checks",
                "serving:checks serving:checks_in_fp8 matmul_times:checks",
                " ".join(["engine:checks regroup:checks layouts:checks large_rank:checks baseline:checks", *_SERVED]),
            ],
            ends_by_s=460,
        ),
    ],
}

FAMILY_STAGES = {
    "cuda": [
        Stage(["families:checks_of_kernels", "families:checks_of_models"], ends_by_s=240),
        Stage(["mixer_times:checks"], ends_by_s=300),
        Stage(["serving:checks_of_gpt_oss"], ends_by_s=580),
    ],
    "cpu": [Stage(["families:checks_of_models", "mixer_times:checks serving:checks_of_gpt_oss"], ends_by_s=460)],
}
"""A run of its own, so that each ends within ten minutes."""


def _chosen(parts: list[str], modules: list[str] | None) -> list[str]:
    kept = ([each for each in part.split() if not modules or each.partition(":")[0] in modules] for part in parts)
    return [" ".join(part) for part in kept if part]


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--device", choices=STAGES, default="cuda", help="cpu rehearses the run at toy size")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the JSON here")
    parser.add_argument("--only", action="append", metavar="MODULE", help="run only the parts that name it")
    parser.add_argument("--families", action="store_true", help="check the families with kernels of their own instead")
    for timed, columns in _GIVEN.items():
        parser.add_argument(f"--{timed}-times", type=Path, metavar="CSV", help=f"times to compare with: {columns}")
    arguments = parser.parse_args()
    given = {timed: path for timed in _GIVEN if (path := getattr(arguments, f"{timed}_times"))}
    for timed, path in given.items():
        if not path.is_file():
            parser.error(f"--{timed}-times: there is no file {path}")
    stages = (FAMILY_STAGES if arguments.families else STAGES)[arguments.device]
    stages = [stage._replace(parts=_chosen(stage.parts, arguments.only)) for stage in stages]
    if not any(stage.parts for stage in stages):
        parser.error(f"--only: no part names {' or '.join(arguments.only)}")
    if arguments.json and not arguments.json.absolute().parent.is_dir():
        parser.error(f"--json: there is no folder {arguments.json.parent}")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # So that the parts are ended too.

    results = run_stages(stages, arguments.device, given)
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
