"""The core's lowered form, in torch's operations."""

from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from polycore import lowered
from polycore.adapters.torch import context
from polycore.adapters.torch.keys import plan_of
from polycore.terms.plan import Plan


def _take(values: Tensor, index: Tensor) -> Tensor:
    return values.gather(-1, index.expand(*values.shape[:-1], -1))


def _concatenate(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, -1)


_PRIMITIVES = lowered.Primitives(_take, _concatenate, torch.ones_like)


def _recipe(key: str, is_double: bool) -> lowered.Recipe:
    return plan_of(key).derived(lowered.make_recipe, "float64" if is_double else "float32")


def _table(key: str, is_double: bool, device: torch.device, position: int) -> Tensor:
    table = _recipe(key, is_double).tables[position]
    if device.type == "cpu" or context.count_dispatch_modes() or torch.jit.is_tracing():
        return torch.from_numpy(table).to(device)
    # Copying to a GPU on every call would wait for it. What is kept must outlive this context.
    kept = plan_of(key).derived(_tables_on, device, is_double)
    if position not in kept:
        with torch.inference_mode(False):
            kept[position] = torch.func.debug_unwrap(torch.from_numpy(table).to(device))
    return kept[position]


def _tables_on(plan: Plan, device: torch.device, is_double: bool) -> dict[int, Tensor]:
    return {}


def lower(
    x: Tensor,
    weight: Tensor | None,
    means: Tensor | None,
    stds: Tensor | None,
    key: str,
    needs_float64: bool,
) -> Tensor:
    is_double = x.dtype == torch.float64 or (needs_float64 and x.device.type != "mps")
    dtype, device = torch.float64 if is_double else torch.float32, x.device
    statistics = None
    if means is not None and stds is not None:
        statistics = means.to(device, dtype), stds.to(device, dtype)
    table = partial(_table, key, is_double, device)
    steps = _recipe(key, is_double).steps
    terms = lowered.expand(_PRIMITIVES, steps, table, x.to(dtype), statistics)
    if weight is not None:
        with torch.autocast(device.type, enabled=False) if is_autocast(x) else nullcontext():
            terms = terms @ weight.to(dtype).T
    return terms.to(x.dtype)


@context.constant_to_the_compiler
def hide_from_dynamo() -> None:
    """Dynamo cannot follow the building of tables; the stage after it records `lower` as it runs.

    Dynamo calls this as it traces, by which time importing it costs nothing.
    """
    torch.compiler.allow_in_graph(lower)


def is_autocast(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)
