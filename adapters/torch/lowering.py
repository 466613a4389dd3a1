"""The core's lowered form in torch's operations, and the arithmetic that it takes."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from polycore import lowered
from polycore.adapters.torch import context
from polycore.adapters.torch.interop import CPU, as_array, lasting_tensor
from polycore.adapters.torch.keys import plan_of
from polycore.arrays.checks import check_shape
from polycore.derivatives import Call, Operand
from polycore.kernels.interface import Array, Statistics
from polycore.statistics.precision import EXPORTED_LOSS, MOST_LOSS, USUAL_LOSS, exceeds_float32
from polycore.terms.plan import Plan

_UNCHANGED, _FLOAT32, _GUARDED_FLOAT32, _FLOAT64 = range(4)
_FEW_VALUES = 2**13  # up to which `index_select` wins, as one operation; `gather` has faster loops


@dataclass(kw_only=True)
class _Primitives(lowered.Primitives):
    device: torch.device
    # The plan's tables, since copying one to a GPU would wait for it. A trace must make its own.
    kept: dict[int, Tensor] | None

    def constant(self, table: np.ndarray) -> Tensor:
        if (kept := self.kept) is None:
            return torch.from_numpy(table).to(self.device)
        if id(table) not in kept:
            kept[id(table)] = lasting_tensor(table, self.device)
        return kept[id(table)]

    def take(self, values: Tensor, index: np.ndarray) -> Tensor:
        if self.rows is not None and self.rows * len(index) < _FEW_VALUES:
            return values.index_select(-1, self.constant(index))
        return values.gather(-1, self.constant(index).expand(*values.shape[:-1], -1))

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), -1)

    def ones_like(self, values: Tensor) -> Tensor:
        return torch.ones_like(values)

    def with_ones(self, parts: Sequence[Tensor]) -> Tensor:
        joined = parts[0] if len(parts) == 1 else self.concatenate(parts)
        return torch.constant_pad_nd(joined, (1, 0), 1.0)

    def linear(self, values: Tensor, weights: Tensor) -> Tensor:
        is_cast = is_autocast(values)
        with torch.autocast(self.device.type, enabled=False) if is_cast else nullcontext():
            return values @ weights.T

    def add_at(self, values: Tensor, index: np.ndarray, width: int) -> Tensor:
        zeros = values.new_zeros((*values.shape[:-1], width))
        return zeros.index_add(values.ndim - 1, self.constant(index), values)


def _tables_on(plan: Plan, device: torch.device) -> dict[int, Tensor]:
    return {}


def is_autocast(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def lower(key: str, statistics: Statistics | None, call: Call) -> Tensor:
    held = (None, None) if statistics is None else statistics[:2]
    arithmetic = _UNCHANGED if statistics is None else _arithmetic(statistics, call.x)
    if torch.compiler.is_compiling():
        _allow_in_graph()
    return _lower(key, int(call.by), call.orders, arithmetic, *held, *call.operands)


def _arithmetic(statistics: Statistics, x: Tensor) -> int:
    """Float64 wherever the values can change unseen, or reading them would wait for a GPU."""
    (means, stds, memo), has_float64 = statistics, not x.is_mps
    is_compiling, is_tracing = torch.compiler.is_compiling(), torch.jit.is_tracing()
    if is_compiling and context.is_exporting():
        return _GUARDED_FLOAT32 if _suits_an_export(means, stds) else _FLOAT64
    if is_tracing and torch.onnx.is_in_onnx_export():
        return _FLOAT32 if _suits_an_export(means, stds) else _FLOAT64
    if not (is_compiling or is_tracing or context.count_dispatch_modes()):
        if memo is not None and CPU in memo:  # a snapshot
            if (key := (_by_value, has_float64)) not in memo:
                memo[key] = _by_value(memo[CPU].means, memo[CPU].stds, has_float64)
            return memo[key]
        if _is_constant_on_host(means) and _is_constant_on_host(stds):
            return _by_value(as_array(CPU, means), as_array(CPU, stds), has_float64)
    return _FLOAT64 if has_float64 else _GUARDED_FLOAT32


def _by_value(means: np.ndarray, stds: np.ndarray, has_float64: bool) -> int:
    if not means.any() and (stds == 1).all():
        return _UNCHANGED  # under a transform each operation is dear
    if not exceeds_float32(means, stds, USUAL_LOSS if has_float64 else MOST_LOSS).any():
        return _FLOAT32
    if not has_float64:
        raise ValueError("these statistics need float64, which Apple's GPUs lack; give a domain")
    return _FLOAT64


def _is_constant_on_host(tensor: Tensor) -> bool:
    return (
        context.is_plain(tensor)
        and tensor.is_cpu
        and torch.func.debug_unwrap(tensor) is tensor
        and not tensor.requires_grad
        and not context.has_tangent(tensor)
    )


@context.constant_to_the_compiler
def _suits_an_export(means: Tensor, stds: Tensor) -> bool:
    with context.outside_any_trace():
        offsets, scales = context.real_tensor(means), context.real_tensor(stds)
        if offsets is None or scales is None or offsets.is_meta:
            return False
        first, second = as_array(CPU, offsets.cpu()), as_array(CPU, scales.cpu())
        return not exceeds_float32(first, second, EXPORTED_LOSS).any()


def _lower(key: str, by: int, orders: tuple[int, ...], arithmetic: int, *tensors: Array) -> Tensor:
    """Flat, for the compiler: the means, the deviations, and then `Call.operands`."""
    means, stds, x, *others = tensors
    plan, is_double = plan_of(key), arithmetic == _FLOAT64 or x.dtype == torch.float64
    dtype, statistics = torch.float64 if is_double else torch.float32, None
    is_tracing, device = torch.jit.is_tracing(), x.device
    if means is not None and not is_tracing:
        check_shape("means", means.shape, (plan.n_terms,))
        check_shape("stds", stds.shape, (plan.n_terms,))
    if others[0] is not None and not is_tracing:
        check_shape("weight", others[0].shape, (others[0].shape[0], plan.n_terms))
    if arithmetic != _UNCHANGED:
        statistics = means.to(device, dtype), stds.to(device, dtype)
        if arithmetic == _GUARDED_FLOAT32 and not is_double:
            lost_bits = MOST_LOSS if x.is_mps else EXPORTED_LOSS + 1
            is_served = ~exceeds_float32(*statistics, lost_bits).any()
            context.assert_in_graph(is_served, "the statistics now need float64; export again")
    rows = math.prod(x.shape[:-1])  # symbolic in some graphs, and a tensor in a trace
    is_exporting, is_recorded = torch.compiler.is_exporting(), context.count_dispatch_modes()
    primitives = _Primitives(
        "float64" if is_double else "float32",
        rows if type(rows) is int and not is_exporting else None,
        torch.compiler.is_compiling() and not is_exporting,
        device=device,
        kept=None if is_recorded or is_tracing else plan.derived(_tables_on, device),
    )
    operands = [each if each is None else _cast(each, dtype) for each in (x, *others)]
    call = Call.of(Operand(by), orders, operands)
    return _cast(lowered.compute(primitives, plan, call, statistics), x.dtype)


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


@context.constant_to_the_compiler
def _allow_in_graph() -> None:
    """Dynamo cannot follow the building of tables; the stage after it records `_lower` as it runs.

    Dynamo calls this as it traces, by which time importing it costs nothing.
    """
    torch.compiler.allow_in_graph(_lower)
