"""Run many seeds, and print each one that fails and a tally of what the others exercised."""

import argparse
import sys
import time
import traceback
from collections import Counter

from tests.simulator.simulation import simulate


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.simulator", description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000, help="how many to run")
    parser.add_argument("--first", type=int, default=0, help="the seed to start from")
    parser.add_argument("--stages", type=int, help="pipeline stages for every seed; by default each draws 1 to 4")
    args = parser.parse_args()
    if not __debug__:
        parser.error("the checks are assertions: run without -O")
    tally, failures, began = Counter[str](), 0, time.process_time()
    for seed in range(args.first, args.first + args.seeds):
        try:
            tally.update(simulate(seed, args.stages))
        except Exception as error:
            if not failures:
                traceback.print_exc()
            failures += 1
            print(f"seed {seed} FAILED (repeat with --first {seed} --seeds 1): {error!r}", flush=True)
    for event, count in sorted(tally.items()):
        print(f"{count:>10,}  {event}")
    print(f"{args.seeds - failures:,} of {args.seeds:,} seeds passed, in {time.process_time() - began:.0f} s of CPU")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
