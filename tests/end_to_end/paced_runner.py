"""A runner whose steps last as long as a real model's, so that a tiny one keeps streams open and the cores free."""

import time

from tests.workers.unchecked import UncheckedRunner

NAME = f"{__name__}:PacedRunner"


class PacedRunner(UncheckedRunner):
    def forward(self, plan):
        time.sleep(0.05)
        return super().forward(plan)
