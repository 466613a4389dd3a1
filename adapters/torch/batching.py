"""The rule for `vmap`: a batch of calls as one call on more rows, where the weights allow."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from polycore.derivatives import Call, Operand


def batched(
    run: Callable[[Call], Tensor],
    call: Call,
    axes: Sequence[int | None],
    size: int,
    is_large: bool,
) -> Tensor:
    """The results along a first axis. `axes` says where each operand has the batch, if it does."""
    operands = [_batch_first(*each, size) for each in zip(call.operands, axes, strict=True)]
    whole = Call.of(call.by, call.orders, operands)
    if call.by != Operand.WEIGHTS and axes[Operand.WEIGHTS] is None:
        return run(whole._replace(weights=call.weights))
    if is_large and size:
        members = ([each if each is None else each[at] for each in operands] for at in range(size))
        return torch.stack([run(Call.of(call.by, call.orders, member)) for member in members])
    # Each member has its own weights and a few rows, whose terms take little more room than those.
    by, x, weights, cotangent, directions = whole
    with torch.autocast(x.device.type, enabled=False):
        if by == Operand.X:
            by_terms = torch.einsum("b...k,bkp->b...p", cotangent, weights)
            return run(Call(by, x, None, by_terms, directions))
        terms = run(Call(Operand.COTANGENT, x, None, None, directions))
        if by == Operand.WEIGHTS:
            return torch.einsum("b...k,b...p->bkp", cotangent, terms)
        return torch.einsum("b...p,bkp->b...k", terms, weights)


def _batch_first(tensor: Tensor | None, axis: int | None, size: int) -> Tensor | None:
    if tensor is None or axis == 0:
        return tensor
    return tensor.expand(size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
