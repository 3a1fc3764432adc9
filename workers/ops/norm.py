"""RMS norm and layer norm."""

from typing import NamedTuple

from lockstep.workers.ops.operation import Rows, Tensor, operation


class Norm(NamedTuple):
    """Its vectors are float32: 16 bits would lose much of a weight that has had an offset added."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    centred: bool
    """Whether it is a layer norm."""


def normalize(x: Tensor, norm: Norm) -> Tensor:
    from torch.nn import functional

    if norm.centred:
        return functional.layer_norm(x.float(), x.shape[-1:], norm.weight, norm.bias, norm.eps).to(x.dtype)
    return functional.rms_norm(x.float(), x.shape[-1:], norm.weight, norm.eps).to(x.dtype)


@operation(widths=lambda x, residual, norm: (x, x))
def add_norm(x: Rows, residual: Rows | None, norm: Norm) -> tuple[Rows, Rows]:
    """Return the norm of `x + residual`, and that sum."""
    total = x if residual is None else x + residual
    return normalize(total, norm), total
