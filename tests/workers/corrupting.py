"""A runner for `WorkerConfig.runner_cls`, in a module light enough for rank processes to import."""

from tests.workers.unchecked import UncheckedRunner

CORRUPTED_RANK = 1
CORRUPTED_POSITION = 30


class CorruptingRunner(UncheckedRunner):
    """On one rank, once, a sequence's first block is swapped for its second behind the controller's back."""

    _corrupted = False

    def launch(self, plan):
        if (
            self.context.placement.rank == CORRUPTED_RANK
            and plan.starts[0] == CORRUPTED_POSITION
            and not self._corrupted
        ):
            self._corrupted = True
            table = self.backend.tables.array[0, plan.slots[0]]
            table[0] = table[1]
        return super().launch(plan)
