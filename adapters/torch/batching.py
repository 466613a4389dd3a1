"""The rule for `vmap`: a batch of calls as one call, where they differ only in their rows."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from polycore import derivatives
from polycore.adapters.torch.expansions import TensorExpansion, sizes_of
from polycore.adapters.torch.lowering import lower
from polycore.derivatives import Call, Operand

Tensors = Sequence[Tensor | None]
# The lowered form takes this many times as long when it cannot read the domain and the statistics,
# since it must then work in float64.
_UNREAD_COST = 4


def batched(
    compute: Callable[[TensorExpansion, Call], Tensor],
    join: Callable[[Tensors], tuple[TensorExpansion, Call]],
    tensors: Tensors,
    axes: Sequence[int | None],
    size: int,
) -> Tensor:
    """The results along a first axis.

    `join` makes a call of the flat tensors. `axes` says where each has the batch, if it does.
    """
    expansion, call = join(tensors)
    _, whole = join([_batch_first(*each, size) for each in zip(tensors, axes, strict=True)])
    shares_expansion = all(axis is None for axis in axes[:3])
    if shares_expansion and call.by != Operand.WEIGHTS and axes[3 + Operand.WEIGHTS] is None:
        return compute(expansion, whole._replace(weights=call.weights))
    n_features, n_terms = sizes_of(expansion.key)
    rows = whole.x.numel() // max(size, 1) // n_features
    if derivatives.pays_for_kernels(rows * (1 if shares_expansion else _UNREAD_COST), n_terms):
        apart = [
            [each] * size if axis is None or each is None else each.unbind(axis)
            for each, axis in zip(tensors, axes, strict=True)
        ]
        members = map(join, zip(*apart, strict=True))
        return torch.stack([compute(own.read(), member) for own, member in members])
    if not shares_expansion:
        return torch.vmap(lambda *own: lower(*join(own)), tuple(axes))(*tensors)
    # Each member has its own weights and a few rows, whose terms take little more room than those.
    by, x, weights, cotangent, directions = whole
    with torch.autocast(x.device.type, enabled=False):
        if by == Operand.X:
            by_terms = torch.einsum("b...k,bkp->b...p", cotangent, weights)
            return compute(expansion, Call(by, x, None, by_terms, directions))
        terms = compute(expansion, Call(Operand.COTANGENT, x, None, None, directions))
        if by == Operand.WEIGHTS:
            return torch.einsum("b...k,b...p->bkp", cotangent, terms)
        return torch.einsum("b...p,bkp->b...k", terms, weights)


def _batch_first(tensor: Tensor | None, axis: int | None, size: int) -> Tensor | None:
    if tensor is None or axis == 0:
        return tensor
    return tensor.expand(size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
