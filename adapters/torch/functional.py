"""A user's tensor: checking it, settling its dtype, and choosing kernels or the lowered form."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.func import debug_unwrap

from polycore.adapters.torch import autograd, context, interop
from polycore.adapters.torch.context import PLAIN_TYPES
from polycore.adapters.torch.keys import key_of, sizes_of
from polycore.adapters.torch.lowering import is_autocast, lower
from polycore.arrays.checks import check_points
from polycore.arrays.dtypes import operand_dtype
from polycore.basis import Basis
from polycore.derivatives import Call, Operand
from polycore.kernels.interface import Statistics

_TERMS, _WIDE = Operand.COTANGENT, (torch.float32, torch.float64)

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
    held = None
    if statistics is not None:
        means, stds = (each if each.is_mps else each.double() for each in statistics)
        held = Statistics(means, stds)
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
    result_dtype = dtype = x.dtype
    held = statistics and statistics.means if weight is None else weight
    if not (held is None or (x.is_cpu and held.is_cpu) or x.device == held.device):
        _check_device(x, held)
    if weight is not None or dtype not in _WIDE:
        x, weight, result_dtype = _in_one_dtype(x, weight, integer_dtype)
    call = Call(_TERMS, x, weight)
    out = _compute(key, statistics, call if derive is None else derive(call))
    if bias is not None:
        # In place saves a pass over the output, but a transform may have batched the bias alone.
        out = out + bias if context.is_transforming() else out.add_(bias)
    return out if out.dtype == result_dtype else out.to(result_dtype)


def _check_device(x: Tensor, held: Tensor) -> None:
    if not (x.is_meta or x.is_mps):
        raise ValueError(
            f"x is on {x.device}, but the layer is on {held.device}; expected one device"
        )


def _in_one_dtype(
    x: Tensor, weight: Tensor | None, integer_dtype: torch.dtype
) -> tuple[Tensor, Tensor | None, torch.dtype]:
    """x and the weight as the kernels take them, and the result's dtype."""
    result = x.dtype if x.is_floating_point() else integer_dtype
    if weight is not None and result != weight.dtype and not is_autocast(x):
        raise TypeError(f"x has dtype {result}, expected the weight's, {weight.dtype}")
    if result.itemsize == 2 and is_autocast(x):
        result = torch.float32
    if x.dtype != result or result not in _WIDE:
        x = x.to(_operand_dtype(x.dtype, result, weight is not None, x.is_mps))
    return x, weight if weight is None or weight.dtype == x.dtype else weight.to(x.dtype), result


@context.constant_to_the_compiler
def _operand_dtype(
    given: torch.dtype, result: torch.dtype, is_weighted: bool, is_mps: bool
) -> torch.dtype:
    names = (str(each).removeprefix("torch.") for each in (given, result))
    name = operand_dtype("x", next(names), next(names), is_weighted)
    return torch.float32 if is_mps and name == "float64" else getattr(torch, name)


def _compute(key: str, statistics: Statistics | None, call: Call) -> Tensor:
    x, weight, held = call.x, call.weights, () if statistics is None else statistics[:2]
    is_plain = type(x) in PLAIN_TYPES and (weight is None or type(weight) in PLAIN_TYPES)
    for each in held:
        is_plain &= type(each) in PLAIN_TYPES and each.is_contiguous() and not each.requires_grad
    if not is_plain or torch.jit.is_tracing():
        return lower(key, statistics, call)
    if torch.compiler.is_compiling():
        is_lowered = context.is_exporting() or context.is_transforming()
        suits_kernels = not is_lowered and (x.is_cpu or _has_kernels(x.device))
        return (autograd.compute if suits_kernels else lower)(key, statistics, call)
    is_transforming = context.is_transforming()
    is_wrapped = is_transforming and any([debug_unwrap(each) is not each for each in held])
    if is_wrapped:
        is_constant = all(map(_is_untransformed, held))
    else:
        is_constant = not (context.in_forward_mode() and any(map(context.has_tangent, held)))
    if statistics and is_constant and not (is_wrapped or context.count_dispatch_modes()):
        statistics = interop.recall(statistics, sizes_of(key)[1])
    is_small = is_transforming and autograd.is_small(key, x)
    suits_kernels = is_constant and not is_small and interop.space_of(x) is not None
    return (autograd.compute if suits_kernels else lower)(key, statistics, call)


@context.constant_to_the_compiler
def _has_kernels(device: torch.device) -> bool:
    return interop.space_of(torch.empty(0, device=device)) is not None


def _is_untransformed(statistic: Tensor) -> bool:
    """`torch.func.grad` wraps all its arguments, even those that it does not differentiate by."""
    inner = debug_unwrap(statistic, recurse=False)
    if inner is statistic:
        return not context.has_tangent(statistic)
    return (
        "Jvp" not in context.transforms()
        and inner.ndim == statistic.ndim
        and not inner.requires_grad
        and _is_untransformed(inner)
    )
