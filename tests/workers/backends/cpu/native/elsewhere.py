"""Run in a process of its own, as Numba's target is fixed at import: generates, and reports what it compiled.

Reads a pickled list of (worker config, requests) from the first path, and pickles its report to the second.
"""

import pickle
import sys
from pathlib import Path

from numba.core import event

from lockstep.workers.backends.cpu.native import compiler, host, program
from tests.workers.driving import LoneRank


def main(jobs_path, report_path):
    kernels = []

    def compile_and_keep(*arguments):
        kernels.append(compiler.compile_kernel(*arguments))
        return kernels[-1]

    program.compile_kernel = compile_and_keep
    generations = []
    with event.install_recorder("numba:run_pass") as passes:
        for worker, requests in pickle.loads(jobs_path.read_bytes()):
            with LoneRank(worker, threads=2) as rank:
                generations.append(rank.generate(requests))
    report = {
        "generations": generations,
        "panel_columns": host.PANEL_COLUMNS,
        "compiler_passes": len(passes.buffer),
        "modules": [kernel.inspect_llvm() for kernel in dict.fromkeys(kernels) if not kernel.cache_hits],
    }
    report_path.write_bytes(pickle.dumps(report))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
