import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks import control_plane
from benchmarks.control_plane import host, served
from benchmarks.control_plane.device import save_config


def report_host(model: Path, options: argparse.Namespace) -> None:
    costs = host.measure(model, host.Load(running=options.sequences, waiting=options.sequences), options.steps)
    print(f"{options.sequences} running sequences, microseconds of CPU, and the ratio to the first row")
    print(f"{'':16}{'plan + commit':>16}{'host a step':>16}{'host a token':>16}{'host a decode':>16}")
    for name, cost in costs.items():
        cells = (f"{value:.4g} {value / base:.2f}x" for value, base in zip(cost, costs["base"], strict=True))
        print(f"{name:16}" + "".join(f"{cell:>16}" for cell in cells))


def report_served(model: Path, options: argparse.Namespace) -> None:
    step_s, streams = options.step_ms / 1000, options.sequences
    ranks, stages, run_s = options.ranks, options.stages, options.seconds
    service = served.measure(model, ranks=ranks, stages=stages, streams=streams, step_s=step_s, duration_s=run_s)
    print(f"{streams} streams through one ingress, -tp {ranks} -pp {stages}, simulated steps of {options.step_ms:g} ms")
    print(f"devices idle {service.idle_share:.1%} of the time")
    print(f"{service.tokens_per_s:,.0f} tokens a second, {service.tokens_a_chunk:.1f} a chunk")
    print("cores: " + ", ".join(f"{kind} {cores:.2f}" for kind, cores in service.cores.items()))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.control_plane",
        description=control_plane.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("part", nargs="?", choices=["host", "served"])
    parser.add_argument("--sequences", type=int, default=256, help="running at once")
    parser.add_argument("--steps", type=int, default=2000, help="host: the steps to time for each load")
    parser.add_argument("--ranks", type=int, default=2, help="served: from 1 to 8")
    parser.add_argument("--stages", type=int, default=1, help="served: pipeline stages, each of so many ranks")
    parser.add_argument("--step-ms", type=float, default=10, help="served: the simulated time of a step")
    parser.add_argument("--seconds", type=float, default=20, help="served: how long to measure")
    options = parser.parse_args(arguments)
    print("The forward pass is SIMULATED. Everything around it is real.")
    with tempfile.TemporaryDirectory() as folder:
        model = save_config(Path(folder), host.POSITIONS, options.stages)
        if options.part != "served":
            report_host(model, options)
        if options.part != "host":
            report_served(model, options)
    return 0


if __name__ == "__main__":
    sys.exit(main())
