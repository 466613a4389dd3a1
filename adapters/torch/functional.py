"""A user's tensor: checking it, settling its dtype, and choosing kernels or the lowered form."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from polycore.adapters.torch import autograd, context, spaces
from polycore.adapters.torch.keys import key_of, sizes_of
from polycore.adapters.torch.lowering import is_autocast, lower
from polycore.arrays.checks import check_points, check_shape
from polycore.arrays.dtypes import operand_dtype
from polycore.basis import Basis
from polycore.derivatives import Call, Operand
from polycore.kernels.interface import Statistics

Derive = Callable[[Call], Call]


class Job(NamedTuple):
    key: str
    statistics: Statistics | None
    integer_dtype: torch.dtype  # of the result, for integer input
    weight: Tensor | None = None
    bias: Tensor | None = None


def expand(
    x: Tensor,
    basis: Basis,
    *,
    statistics: tuple[Tensor, Tensor] | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The terms of x, differentiable to any order: (..., d) -> (..., P).

    Args:
        x: floats keep their dtype.
        basis: the terms.
        statistics: `(means, stds)`, two (P,) tensors on x's device, to standardize by.
        dtype: the result's type for integer input; torch's default if None.

    >>> expand(torch.tensor([2.0, 3.0]), polycore.Basis(2, 2))
    tensor([2., 3., 4., 6., 9.])
    """
    if not isinstance(basis, Basis):
        raise TypeError(f"basis is a {type(basis).__name__}, expected a polycore.Basis")
    held = statistics and Statistics(*(t if t.is_mps else t.double() for t in statistics))
    return apply(Job(key_of(basis), held, dtype or torch.get_default_dtype()), x)


def accept(x: object, key: str) -> Tensor:
    """x, if it is a dense tensor with the inputs on its last axis."""
    if not isinstance(x, Tensor):
        raise TypeError(f"x is a {type(x).__name__}, expected a torch.Tensor")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"x is {'nested' if x.is_nested else x.layout}, expected a dense tensor")
    if torch.jit.is_tracing():
        return x.split([sizes_of(key)[0]], -1)[0]  # a check that the trace keeps
    check_points(x.shape, sizes_of(key)[0])
    return x


def apply(job: Job, x: Tensor, derive: Derive | None = None) -> Tensor:
    """The terms of x or their weighted sums; or the call that `derive` makes of that one."""
    key, statistics, integer_dtype, weight, bias = job
    x = accept(x, key)
    result_dtype = x.dtype if x.is_floating_point() else integer_dtype
    held = statistics and statistics.means if weight is None else weight
    if held is not None and x.device != held.device and x.device.type not in ("meta", "mps"):
        raise ValueError(
            f"x is on {x.device}, but the layer is on {held.device}; expected one device"
        )
    if (result_dtype.itemsize == 2 or weight is not None) and is_autocast(x):
        result_dtype = torch.float32 if result_dtype.itemsize == 2 else result_dtype
    elif weight is not None and result_dtype != weight.dtype:
        raise TypeError(f"x has dtype {result_dtype}, expected the weight's, {weight.dtype}")
    if x.dtype != result_dtype or x.itemsize < 4:
        x = x.to(_operand_dtype(x.dtype, result_dtype, weight is not None, x.is_mps))
    if weight is not None:
        if not torch.jit.is_tracing():
            check_shape("weight", weight.shape, (weight.shape[0], sizes_of(key)[1]))
        weight = weight if weight.dtype == x.dtype else weight.to(x.dtype)
    call = Call(Operand.COTANGENT, x, weight)
    call = call if derive is None else derive(call)
    out = (autograd.compute if _suits_kernels(job, call) else lower)(key, statistics, call)
    if bias is not None:
        # In place saves a pass over the output, but a transform may have batched the bias alone.
        out = out + bias if context.is_transforming() else out.add_(bias)
    return out if out.dtype == result_dtype else out.to(result_dtype)


@context.constant_to_the_compiler
def _operand_dtype(
    given: torch.dtype, result: torch.dtype, is_weighted: bool, is_mps: bool
) -> torch.dtype:
    names = (str(each).removeprefix("torch.") for each in (given, result))
    name = operand_dtype("x", next(names), next(names), is_weighted)
    return torch.float32 if is_mps and name == "float64" else getattr(torch, name)


def _suits_kernels(job: Job, call: Call) -> bool:
    x, held = call.x, () if job.statistics is None else job.statistics[:2]
    if (
        torch.jit.is_tracing()
        or not context.is_plain(x)
        or not (call.weights is None or context.is_plain(call.weights))
    ):
        return False
    for each in held:
        if not context.is_plain(each) or each.requires_grad or not each.is_contiguous():
            return False
    if torch.compiler.is_compiling():
        return (
            not context.is_exporting()
            and not context.is_transforming()
            and (x.is_cpu or _has_kernels(x.device))
        )
    if spaces.space_of(x) is None:
        return False
    if context.is_transforming():
        return not autograd.is_small(job.key, x) and all(map(_is_untransformed, held))
    return not any(map(context.has_tangent, held))


@context.constant_to_the_compiler
def _has_kernels(device: torch.device) -> bool:
    return spaces.space_of(torch.empty(0, device=device)) is not None


def _is_untransformed(statistic: Tensor) -> bool:
    """`torch.func.grad` wraps all its arguments, even those that it does not differentiate by."""
    inner = torch.func.debug_unwrap(statistic, recurse=False)
    if inner is statistic:
        return not context.has_tangent(statistic)
    return (
        "Jvp" not in context.transforms()
        and inner.ndim == statistic.ndim
        and not inner.requires_grad
        and _is_untransformed(inner)
    )
