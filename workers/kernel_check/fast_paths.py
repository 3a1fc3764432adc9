"""One check for each fast path that a cuda rank would take. One that fails is left to its operation's other kernel."""

from collections.abc import Iterator
from dataclasses import replace

from lockstep.workers.backends.interface import RankContext
from lockstep.workers.kernel_check.comparison import Check
from lockstep.workers.kernel_check.operations import check_operation
from lockstep.workers.kernel_check.whole_pass import check_pass
from lockstep.workers.layers.experts import Experts
from lockstep.workers.ops.attention import attend
from lockstep.workers.ops.experts import mix_experts
from lockstep.workers.ops.linear import linear
from lockstep.workers.protocol.tuning import FAST_PATHS, FLASH_ATTENTION, FP8_PRODUCTS, GROUPED_PRODUCTS

_ROUNDED_TO_FP8 = 0.4
"""The tolerance where a kernel's results are rounded to FP8. That errs by about 0.03, and a wrong index by 1."""
_SUMMED_IN_FEWER_BITS = 0.06
"""The tensor cores add FP8 products up less finely than float16 would show."""


def only(path: str | None, context: RankContext) -> RankContext:
    config = context.config
    for other in sorted((FAST_PATHS & config.kernels) - {path}):
        config = config.avoiding(other)
    return replace(context, config=config)


def checks(context: RankContext) -> Iterator[Check]:
    if context.config.backend != "cuda":
        return
    from lockstep.workers.backends.cuda.choices import choose, fast_paths_of
    from lockstep.workers.backends.cuda.device import open_device

    runs = {FLASH_ATTENTION: _flash_attention, FP8_PRODUCTS: _fp8_products, GROUPED_PRODUCTS: _grouped_products}
    for path in fast_paths_of(choose(context, open_device(context).chip)):
        yield Check(path, runs[path])


def _flash_attention(context: RankContext) -> None:
    check_operation(attend, only(FLASH_ATTENTION, replace(context, config=context.config.choosing(flash_from_rows=1))))


def _grouped_products(context: RankContext) -> None:
    context = only(GROUPED_PRODUCTS, replace(context, config=context.config.choosing(grouped_from_rows=1)))
    check_operation(mix_experts, context)
    check_pass(context, eager=context.config.enforce_eager)


def _fp8_products(context: RankContext) -> None:
    context, kernels = only(FP8_PRODUCTS, context), context.config.kernels
    if "linear" in kernels:
        check_operation(linear, context, _SUMMED_IN_FEWER_BITS)
    if "mix_experts" in kernels and any(isinstance(layer.feed_forward, Experts) for layer in context.spec.layers):
        check_operation(mix_experts, context, _ROUNDED_TO_FP8)
    check_pass(context, eager=context.config.enforce_eager, least_tolerance=_ROUNDED_TO_FP8)
