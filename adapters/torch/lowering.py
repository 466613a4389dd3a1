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
from polycore.adapters.torch.expansions import TensorExpansion, plan_of
from polycore.adapters.torch.interop import CPU, as_array
from polycore.arrays.checks import check_shape
from polycore.derivatives import Call, Operand
from polycore.kernels.interface import Array, Statistics
from polycore.statistics.precision import EXPORTED_LOSS, MOST_LOSS, USUAL_LOSS, exceeds_float32
from polycore.terms.plan import Plan

_FLOAT32, _GUARDED_FLOAT32, _FLOAT64 = range(3)
_FEW_VALUES = 2**13  # up to which `index_select` wins, as one operation; `gather` has faster loops


@dataclass(kw_only=True)
class _TorchPrimitives(lowered.Primitives):
    device: torch.device
    # The plan's indices, since copying one to a GPU would wait for it. A trace must make its own.
    kept: dict[int, Tensor] | None

    def constant(self, table: np.ndarray) -> Tensor:
        return torch.from_numpy(table).to(self.device)

    def _indices(self, index: np.ndarray) -> Tensor:
        if (kept := self.kept) is None:
            return self.constant(index)
        if id(index) not in kept:
            # It must outlive the mode or the transform that it is made in.
            with torch.inference_mode(False), context.outside_any_transform():
                kept[id(index)] = self.constant(index)
        return kept[id(index)]

    def split(self, ends: Tensor) -> tuple[Tensor, Tensor]:
        rounded = ends.to(getattr(torch, self.dtype))
        rest = (ends - rounded.to(ends.dtype)).to(rounded.dtype)
        return rounded.to(self.device), rest.to(self.device)

    def take(self, values: Tensor, index: np.ndarray) -> Tensor:
        if self.rows is not None and self.rows * len(index) < _FEW_VALUES:
            return values.index_select(-1, self._indices(index))
        return values.gather(-1, self._indices(index).expand(*values.shape[:-1], -1))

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
        return zeros.index_add(values.ndim - 1, self._indices(index), values)


def _tables_on(plan: Plan, device: torch.device) -> dict[int, Tensor]:
    return {}


def is_autocast(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def lower(expansion: TensorExpansion, call: Call) -> Tensor:
    arithmetic = _arithmetic(expansion.statistics, call.x)
    if not torch.compiler.is_compiling():
        return _lower(expansion, call, arithmetic)
    _allow_in_graph()
    tensors = *expansion.as_tensors(call.x.device), *call.operands
    return _lower_flat(expansion.key, int(call.by), call.orders, arithmetic, *tensors)


def _arithmetic(statistics: Statistics | None, x: Tensor) -> int:
    """What float32 x is computed in. That is float64 wherever the statistics cannot be read."""
    if statistics is None:
        return _FLOAT32
    (means, stds, memo), has_float64 = statistics, not x.is_mps
    if memo is not None:
        if (key := (_by_value, has_float64)) not in memo:
            memo[key] = _by_value(means, stds, has_float64)
        return memo[key]
    if torch.compiler.is_compiling() and context.is_exporting():
        return _GUARDED_FLOAT32 if _suits_an_export(means, stds) else _FLOAT64
    if torch.jit.is_tracing() and torch.onnx.is_in_onnx_export():
        return _FLOAT32 if _suits_an_export(means, stds) else _FLOAT64
    return _FLOAT64 if has_float64 else _GUARDED_FLOAT32


def _by_value(means: np.ndarray, stds: np.ndarray, has_float64: bool) -> int:
    if not exceeds_float32(means, stds, USUAL_LOSS if has_float64 else MOST_LOSS).any():
        return _FLOAT32
    if not has_float64:
        raise ValueError("these statistics need float64, which Apple's GPUs lack; give a domain")
    return _FLOAT64


@context.constant_to_the_compiler
def _suits_an_export(means: Tensor, stds: Tensor) -> bool:
    with context.outside_any_trace():
        offsets, scales = context.real_tensor(means), context.real_tensor(stds)
        if offsets is None or scales is None or offsets.is_meta:
            return False
        first, second = as_array(CPU, offsets.cpu()), as_array(CPU, scales.cpu())
        return not exceeds_float32(first, second, EXPORTED_LOSS).any()


def _lower_flat(
    key: str, by: int, orders: tuple[int, ...], arithmetic: int, *tensors: Array
) -> Tensor:
    """For the compiler, which takes only constants and tensors."""
    call = Call.of(Operand(by), orders, tensors[3:])
    return _lower(TensorExpansion(key).with_tensors(tensors[:3]), call, arithmetic)


def _lower(expansion: TensorExpansion, call: Call, arithmetic: int) -> Tensor:
    (key, domain, given, _), x, is_tracing = expansion, call.x, torch.jit.is_tracing()
    plan, is_double = plan_of(key), arithmetic == _FLOAT64 or x.dtype == torch.float64
    dtype, statistics = torch.float64 if is_double else torch.float32, None
    if not is_tracing:
        _check_shapes(plan, expansion, call.weights)
    rows = math.prod(x.shape[:-1])  # symbolic in some graphs, and a tensor in a trace
    is_exporting, is_recorded = torch.compiler.is_exporting(), context.count_dispatch_modes()
    primitives = _TorchPrimitives(
        "float64" if is_double else "float32",
        rows if type(rows) is int and not is_exporting else None,
        torch.compiler.is_compiling() and not is_exporting,
        device=x.device,
        kept=None if is_recorded or is_tracing else plan.derived(_tables_on, x.device),
    )
    if given is not None:
        means, stds = (
            primitives.constant(each.astype(primitives.dtype))
            if isinstance(each, np.ndarray)
            else each.to(x.device, dtype)
            for each in given[:2]
        )
        statistics = means, stds
        if arithmetic == _GUARDED_FLOAT32 and not is_double:
            lost_bits = MOST_LOSS if x.is_mps else EXPORTED_LOSS + 1
            is_served = ~exceeds_float32(means, stds, lost_bits).any()
            context.assert_in_graph(is_served, "the statistics now need float64; export again")
    operands = [each if each is None else _cast(each, dtype) for each in call.operands]
    call = Call.of(call.by, call.orders, operands)
    return _cast(lowered.compute(primitives, plan, call, statistics, domain), x.dtype)


def _check_shapes(plan: Plan, expansion: TensorExpansion, weight: Tensor | None) -> None:
    """Broadcasting could hide a wrong one."""
    ends, means, stds = expansion.tensors
    if ends is not None:
        check_shape("domain", ends.shape, (2, plan.n_features))
    if means is not None and stds is not None:
        check_shape("means", means.shape, (plan.n_terms,))
        check_shape("stds", stds.shape, (plan.n_terms,))
    if weight is not None:
        check_shape("weight", weight.shape, (weight.shape[0], plan.n_terms))


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


@context.constant_to_the_compiler
def _allow_in_graph() -> None:
    """Dynamo cannot follow the building of tables; the stage after it records the lowered form.

    Dynamo calls this as it traces, by which time importing it costs nothing.
    """
    torch.compiler.allow_in_graph(_lower_flat)
