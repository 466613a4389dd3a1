"""The kernels with their gradients: as an `autograd.Function`, and as an operator for the compiler.

Both compute the standardized terms of x, times `weight.T` if there is a weight. Their arguments
are always (x, weight, means, stds, key, needs_float64); only the lowered form uses the last.
"""

from typing import Any

import torch
from torch import Tensor

from polycore import operations
from polycore.adapters.torch import context
from polycore.adapters.torch.keys import plan_of
from polycore.adapters.torch.lowering import lower
from polycore.adapters.torch.scalings import PLAIN_TYPES, scaling_of
from polycore.adapters.torch.spaces import space_of
from polycore.arrays.checks import check_shape
from polycore.arrays.gpu_space import GpuScaling
from polycore.arrays.spaces import Space
from polycore.terms.plan import Plan

Job = tuple[Space, Plan, Any]  # what `polycore.operations` take first
Gradients = tuple[Tensor | None, Tensor | None]


def _job(x: Tensor, weight: Tensor | None, means: Any, stds: Any, key: str, _: bool) -> Job:
    plan = plan_of(key)
    if weight is not None:
        check_shape("weight", weight.shape, (len(weight), plan.n_terms))
    if means is None:
        return space_of(x), plan, None
    if not means.shape == stds.shape == (plan.n_terms,):
        check_shape("means", means.shape, (plan.n_terms,))
        check_shape("stds", stds.shape, (plan.n_terms,))
    return space_of(x), plan, scaling_of(means, stds)


def run_kernel(x: Tensor, weight: Tensor | None, *rest: Any) -> Tensor:
    return _values(_job(x, weight, *rest), x, weight)


def _values(job: Job, x: Tensor, weight: Tensor | None) -> Tensor:
    if weight is None:
        return operations.expand(*job, x)
    return operations.evaluate(*job, x.detach(), weight.detach())


def _kernel_gradients(
    job: Job, g: Tensor, wanted: Any, x: Tensor, weight: Tensor | None
) -> Gradients:
    g = g.resolve_neg()
    if weight is None:
        return operations.vjp(*job, x, g), None
    return operations.evaluate_vjp(*job, x.detach(), weight.detach(), g.detach(), wanted)


def _lowered_gradients(
    g: Tensor, wanted: Any, x: Tensor, weight: Tensor | None, *rest: Any
) -> Gradients:
    """Differentiable, and batchable under any transform."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, so that hooks on the inputs do not fire here as well.
        x, weight = x.view_as(x), None if weight is None else weight.view_as(weight)
        inputs: list[Any] = [
            t for t, is_wanted in zip((x, weight), wanted, strict=True) if is_wanted
        ]
        found = torch.autograd.grad(lower(x, weight, *rest), inputs, g, create_graph=create_graph)
    return found[0] if wanted[0] else None, found[-1] if wanted[1] else None


def _backward(g: Tensor, wanted: Any, *arguments: Any) -> Gradients:
    if _needs_lowering(g):
        return _lowered_gradients(g, wanted, *arguments)
    for_x, for_weight = torch.ops.polycore.gradients(g, wanted, *arguments)
    return for_x if wanted[0] else None, for_weight if wanted[1] else None


def _needs_lowering(g: Tensor) -> bool:
    return torch.is_grad_enabled() or context.is_transforming() or context.is_legacy_batched(g)


class Expand(torch.autograd.Function):
    """It keeps the statistics as they were, since they may change before the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, rest: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.job, ctx.key = _job(x, weight, *rest), rest[2]
        out = _values(ctx.job, x, weight)
        if not x.is_cpu:  # on the CPU, a job has its own copy
            means, stds, needs_float64 = rest[0].clone(), rest[1].clone(), ctx.job[2].needs_float64
            ctx.rest = means, stds, ctx.key, needs_float64
            ctx.job = *ctx.job[:2], GpuScaling(means.data_ptr(), stds.data_ptr(), needs_float64)
        return out

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        wanted, inputs, scaling = ctx.needs_input_grad[:2], ctx.saved_tensors, ctx.job[2]
        if not (_needs_lowering(g) or context.count_dispatch_modes() or type(g) not in PLAIN_TYPES):
            return *_kernel_gradients(ctx.job, g, wanted, *inputs), None
        if not g.is_cpu:
            return *_backward(g, wanted, *inputs, *ctx.rest), None
        means, stds = map(torch.tensor, (scaling.means, scaling.stds)) if scaling else (None, None)
        rest = means, stds, ctx.key, bool(scaling and scaling.needs_float64)
        return *_backward(g, wanted, *inputs, *rest), None


_ARGUMENTS = "Tensor x, Tensor? weight, Tensor? means, Tensor? stds, str key, bool needs_float64"
torch.library.define("polycore::expand", f"({_ARGUMENTS}) -> Tensor")
torch.library.define(
    "polycore::gradients", f"(Tensor g, bool[] wanted, {_ARGUMENTS}) -> (Tensor, Tensor)"
)
torch.library.impl("polycore::expand", ("cpu", "cuda"), run_kernel)


@torch.library.impl("polycore::gradients", ("cpu", "cuda"))
def _gradients(g: Tensor, wanted: Any, *arguments: Any) -> tuple[Tensor, ...]:
    found = _kernel_gradients(_job(*arguments), g, wanted, *arguments[:2])
    return tuple(g.new_empty(0) if each is None else each for each in found)


@torch.library.register_fake("polycore::expand")
def _fake_expand(
    x: Tensor, weight: Tensor | None, means: Any, stds: Any, key: str, _: bool
) -> Tensor:
    return x.new_empty((*x.shape[:-1], plan_of(key).n_terms if weight is None else weight.shape[0]))


@torch.library.register_fake("polycore::gradients")
def _fake_gradients(g: Tensor, wanted: Any, x: Tensor, weight: Any, *_: Any) -> tuple[Tensor, ...]:
    return g.new_empty(x.shape if wanted[0] else 0), g.new_empty(weight.shape if wanted[1] else 0)


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.rest = inputs[4:]


def _operator_backward(ctx: Any, g: Tensor) -> Any:
    return *_backward(g, ctx.needs_input_grad[:2], *ctx.saved_tensors, *ctx.rest), *[None] * 4


torch.library.register_autograd("polycore::expand", _operator_backward, setup_context=_save_inputs)
