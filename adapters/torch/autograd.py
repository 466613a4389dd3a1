"""The kernels with their gradients: as an `autograd.Function`, and as an operator for the compiler.

Both compute the standardized terms of x, times `weight.T` if there is a weight. Their arguments
are always (x, weight, means, stds, key, needs_float64).
"""

from typing import Any

import torch
from torch import Tensor

from polycore import operations
from polycore.adapters.torch import context
from polycore.adapters.torch.keys import plan_of
from polycore.adapters.torch.lowering import lower
from polycore.adapters.torch.spaces import scaling_of, space_of
from polycore.checks import check_shape
from polycore.plan import Plan
from polycore.spaces import Space

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
Gradients = tuple[Tensor | None, Tensor | None]


def _job(
    x: Tensor, weight: Tensor | None, means: Any, stds: Any, key: str, needs_float64: bool
) -> tuple[Space, Plan, Any]:
    plan = plan_of(key)
    if weight is not None:
        check_shape("weight", weight.shape, (len(weight), plan.n_terms))
    if means is None:
        return space_of(x), plan, None
    check_shape("means", means.shape, (plan.n_terms,))
    check_shape("stds", stds.shape, (plan.n_terms,))
    return space_of(x), plan, scaling_of(means, stds, needs_float64)


def run_kernel(x: Tensor, weight: Tensor | None, *rest: Any) -> Tensor:
    job = _job(x, weight, *rest)
    if weight is None:
        return operations.expand(*job, x)
    return operations.evaluate(*job, x.detach(), weight.detach())


def _kernel_gradients(
    g: Tensor, wanted: Any, x: Tensor, weight: Tensor | None, *rest: Any
) -> Gradients:
    job = _job(x, weight, *rest)
    if weight is None:
        return operations.vjp(*job, x, g.resolve_neg()), None
    return operations.evaluate_vjp(
        *job, x.detach(), weight.detach(), g.detach().resolve_neg(), wanted
    )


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


def _backward(g: Tensor, wanted: Any, *arguments: Any) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled() or context.is_transforming() or context.is_legacy_batched(g):
        gradients = _lowered_gradients(g, wanted, *arguments)
    elif context.count_dispatch_modes() or type(g) not in PLAIN_TYPES:
        for_x, for_weight = torch.ops.polycore.gradients(g, wanted, *arguments)
        gradients = for_x if wanted[0] else None, for_weight if wanted[1] else None
    else:
        gradients = _kernel_gradients(g, wanted, *arguments)
    return *gradients, None, None, None, None


class Expand(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, *rest: Any) -> Tensor:
        means, stds, key, needs_float64 = rest
        ctx.save_for_backward(x, weight)
        # Copies, because the statistics may be updated before the backward pass.
        ctx.rest = rest if means is None else (means.clone(), stds.clone(), key, needs_float64)
        return run_kernel(x, weight, *rest)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        return _backward(g, ctx.needs_input_grad[:2], *ctx.saved_tensors, *ctx.rest)


_ARGUMENTS = "Tensor x, Tensor? weight, Tensor? means, Tensor? stds, str key, bool needs_float64"
torch.library.define("polycore::expand", f"({_ARGUMENTS}) -> Tensor")
torch.library.define(
    "polycore::gradients", f"(Tensor g, bool[] wanted, {_ARGUMENTS}) -> (Tensor, Tensor)"
)
torch.library.impl("polycore::expand", ("cpu", "cuda"), run_kernel)


@torch.library.impl("polycore::gradients", ("cpu", "cuda"))
def _gradients(g: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return tuple(g.new_empty(0) if t is None else t for t in _kernel_gradients(g, *arguments))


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


torch.library.register_autograd("polycore::expand", Expand.backward, setup_context=_save_inputs)
