"""Each kernel against its definition, on the cases that the tests run in Triton's interpreter."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.gpu_check.report import Check, Figures, Setting
from tests.workers.backends.cuda.cases import CASES, Case


def _checks(setting: Setting, dtype_name: str) -> Iterator[Check]:
    def measure(case: Case) -> Figures:
        return {"largest_difference": case(torch.device(setting.device), getattr(torch, dtype_name))}

    for name, case in CASES.items():
        yield Check(f"{name} ({dtype_name})", partial(measure, case))


checks_in_bfloat16 = partial(_checks, dtype_name="bfloat16")
checks_in_float16 = partial(_checks, dtype_name="float16")
