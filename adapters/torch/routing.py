"""Checking a tensor, and choosing by context among the kernels, the operator and the lowered form.

No single wrapping of a foreign kernel is right everywhere: under `jacfwd` or export, each loses
derivatives or freezes values without a word.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from polycore.adapters.torch import context
from polycore.adapters.torch.autograd import Expand, run_kernel
from polycore.adapters.torch.keys import count_features
from polycore.adapters.torch.lowering import hide_from_dynamo, is_autocast, lower
from polycore.adapters.torch.scalings import PLAIN_TYPES, is_readable, present_precision, scaling_of
from polycore.adapters.torch.spaces import has_cuda_kernels
from polycore.arrays.checks import check_points, not_real

_HALVES = (torch.float16, torch.bfloat16)


def accept(x: Any, key: str) -> Tensor:
    """x, if it has real numbers and the inputs on its last axis."""
    if not isinstance(x, Tensor):
        raise TypeError(f"x is a {type(x).__name__}, expected a torch.Tensor")
    if x.layout != torch.strided:
        raise TypeError(f"x has layout {x.layout}, expected a dense tensor")
    if torch.jit.is_tracing():
        x = x.split([count_features(key)], -1)[0]  # a check that the trace keeps
    else:
        check_points(x.shape, count_features(key))
    if x.is_complex():
        raise not_real("x", x.dtype)
    return x


@context.constant_to_the_compiler
def _gpu_has_kernels() -> bool:
    return has_cuda_kernels()


def has_kernels(x: Tensor) -> bool:
    return x.is_cpu or (x.is_cuda and _gpu_has_kernels())


def apply(
    x: Any,
    linear: tuple[Tensor, Tensor | None] | None,
    means: Tensor,
    stds: Tensor,
    key: str,
    needs_float64: bool,
    layer_dtype: torch.dtype,
) -> Tensor:
    """The standardized terms of x, through a linear map if there is a (weight, bias)."""
    x = accept(x, key)
    result_dtype = x.dtype
    if not result_dtype.is_floating_point:
        if not torch.compiler.is_compiling():
            needs_float64 = present_precision(means, stds, needs_float64)
        # Integers lose no more on the way in than the arithmetic would.
        is_wide = needs_float64 or layer_dtype == torch.float64
        x, result_dtype = x.double() if is_wide else x.float(), layer_dtype
    weight, bias = linear or (None, None)
    held = means if weight is None else weight
    if x.device != held.device and x.device.type not in ("meta", "mps"):
        raise ValueError(
            f"x is on {x.device}, but the layer is on {held.device}; expected one device"
        )
    if (result_dtype in _HALVES or weight is not None) and is_autocast(x):
        result_dtype = torch.float32 if result_dtype in _HALVES else result_dtype
    elif weight is not None and result_dtype != weight.dtype:
        raise TypeError(f"x has dtype {result_dtype}, expected the weight's, {weight.dtype}")
    # Only the kernels for the terms themselves read and write halves.
    if x.itemsize < 4 and not (weight is None and x.dtype == result_dtype in _HALVES):
        x = x.float()
    out = _route(
        x, weight if weight is None else weight.to(x.dtype), means, stds, key, needs_float64
    )
    if bias is not None:
        # In place saves a pass over the output, but a transform may have batched the bias alone.
        out = out + bias if context.is_transforming() else out.add_(bias)
    return out if out.dtype == result_dtype else out.to(result_dtype)


def _route(x: Tensor, weight: Tensor | None, means: Tensor, stds: Tensor, *rest: Any) -> Tensor:
    is_compiling, is_tracing = torch.compiler.is_compiling(), torch.jit.is_tracing()
    if is_compiling:
        hide_from_dynamo()
    if (
        (is_compiling and context.is_exporting())
        or is_tracing
        or type(x) not in PLAIN_TYPES
        or not has_kernels(x)
        or not (weight is None or type(weight) in PLAIN_TYPES)
        or not (_suits_kernels(means, x) and _suits_kernels(stds, x))
        or context.is_transforming()
    ):
        return (lower if is_compiling else _lower_now)(x, weight, means, stds, *rest)
    if is_compiling or context.count_dispatch_modes():
        return torch.ops.polycore.expand(x, weight, means, stds, *rest)
    if x.is_neg() or context.is_legacy_batched(x):
        return _lower_now(x, weight, means, stds, *rest)
    if torch.is_grad_enabled() and (
        x.requires_grad or (weight is not None and weight.requires_grad)
    ):
        return Expand.apply(x, weight, (means, stds, *rest))
    return run_kernel(x, weight, means, stds, *rest)


def _suits_kernels(statistic: Tensor, x: Tensor) -> bool:
    return is_readable(statistic) and statistic.device == x.device and not statistic.requires_grad


def _lower_now(
    x: Tensor, weight: Tensor | None, means: Tensor, stds: Tensor, key: str, needs_float64: bool
) -> Tensor:
    """Outside the compiler, the statistics' present values say which arithmetic they need."""
    is_recorded = torch.jit.is_tracing() or context.count_dispatch_modes()
    are_constants = (
        x.is_cpu
        and not is_recorded
        and all(
            torch.func.debug_unwrap(each) is each
            and _suits_kernels(each, x)
            and unpack_dual(each).tangent is None
            for each in (means, stds)
        )
    )
    if are_constants and means.shape == stds.shape:
        scaling = scaling_of(means, stds)
        if scaling is None:  # under a transform each operation is dear
            return lower(x, weight, None, None, key, False)
        needs_float64 = scaling.needs_float64
    else:
        needs_float64 = present_precision(means, stds, needs_float64)
    return lower(x, weight, means, stds, key, needs_float64)
