"""Any `derivatives.Call` on the kernels, wrapped as its context needs, with rules of every order.

Each rule is another call, which chooses its own wrapping. No single one is right everywhere:
a classic `autograd.Function` fails under torch.func, and an operator drops forward-mode tangents.
Functions and operators take the means, the stds and then `Call.operands`, as flat tensors.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from polycore.adapters.torch import batching, context, spaces
from polycore.adapters.torch.keys import Signature, plan_of, sizes_of
from polycore.adapters.torch.lowering import lower
from polycore.derivatives import Call, Operand
from polycore.kernels.interface import MOST_DIRECTIONS, Statistics

# Under a transform, a Function costs as much as the lowered form does for this many terms.
SMALLEST_TRANSFORMED_JOB = 2**15
_RULED_TRANSFORMS = {"Vmap", "Grad", "Jvp"}

Context = Any  # autograd's, to which each function adds its own attributes
Tensors = Sequence[Tensor | None]


def compute(key: str, statistics: Statistics | None, call: Call) -> Tensor:
    """A call with statistics that are constants, on a device with kernels."""
    if len(call.directions) > MOST_DIRECTIONS:
        return lower(key, statistics, call)
    if torch.compiler.is_compiling():
        return _by_operator(key, statistics, call)
    operands, held = call.operands, (None, None) if statistics is None else statistics[:2]
    tensors = [each for each in operands if each is not None]
    is_opaque = context.count_dispatch_modes() or any(map(_is_opaque, tensors))
    if context.is_transforming():
        if is_opaque or not context.transforms() <= _RULED_TRANSFORMS:
            return lower(key, statistics, call)
        return _Transformable.apply(Signature(key, call.by, call.orders), *held, *operands)
    has_tangents = any(map(context.has_tangent, tensors))
    if is_opaque:
        # Legacy batching calls an operator once for each member of the batch.
        is_looped = any(map(context.is_legacy_batched, tensors))
        is_lowered = has_tangents or (is_looped and is_small(key, call.x))
        return (lower if is_lowered else _by_operator)(key, statistics, call)
    if has_tangents or (torch.is_grad_enabled() and any([t.requires_grad for t in tensors])):
        return _Differentiable.apply(Signature(key, call.by, call.orders), *held, *operands)
    return spaces.run(plan_of(key), statistics, call)[0]


def _is_opaque(tensor: Tensor) -> bool:
    """Whether only torch's dispatcher can get at its values."""
    return not context.is_plain(tensor) or context.is_legacy_batched(tensor)


def is_small(key: str, x: Tensor) -> bool:
    """With the rows of every `vmap` around it."""
    n_features, n_terms = sizes_of(key)
    values = math.prod(torch.func.debug_unwrap(x).shape) // n_features * n_terms
    return values < SMALLEST_TRANSFORMED_JOB


def _unflatten(signature: Signature, tensors: Tensors) -> tuple[Statistics | None, Call]:
    means, stds, *operands = tensors
    statistics = None if means is None else Statistics(means, stds)
    return statistics, Call.of(signature.by, signature.orders, operands)


def _run(signature: Signature, *tensors: Tensor | None) -> Tensor:
    return spaces.run(plan_of(signature.key), *_unflatten(signature, tensors))[0]


def _save(ctx: Context, signature: Signature, tensors: Tensors) -> None:
    """The statistics are copied, since they may be updated before the backward pass."""
    means, stds, *operands = tensors
    ctx.signature = signature
    ctx.statistics = (
        None if means is None or stds is None else Statistics(means.clone(), stds.clone())
    )
    ctx.save_for_backward(*operands)


def _cotangents(ctx: Context, upstream: Tensor | None, wanted: list[bool]) -> list[Tensor | None]:
    """One for each of the call's operands."""
    found: list[Tensor | None] = [None] * len(wanted)
    if upstream is None:
        return found
    key, statistics = ctx.signature.key, ctx.statistics
    call = Call.of(ctx.signature.by, ctx.signature.orders, ctx.saved_tensors)
    pending = {at: call.pulled_back(at, upstream) for at, flag in enumerate(wanted) if flag}
    if wanted[Operand.X] and wanted[Operand.WEIGHTS] and _is_bare(pending[Operand.X]):
        found[:2] = spaces.run(plan_of(key), statistics, pending.pop(Operand.X), with_weights=True)
        del pending[Operand.WEIGHTS]
    for position, each in pending.items():
        found[position] = compute(key, statistics, each)
    return found


def _is_bare(call: Call) -> bool:
    """Whether nothing will differentiate, batch or record its result."""
    if torch.is_grad_enabled() or context.is_transforming() or context.count_dispatch_modes():
        return False
    return len(call.directions) <= MOST_DIRECTIONS and not any(
        _is_opaque(each) or context.has_tangent(each) for each in call.operands if each is not None
    )


def _needed_now(ctx: Context) -> list[bool]:
    """The operands whose gradients this very pass uses: a loss on du/dx skips the weights'."""
    wanted = list(ctx.needs_input_grad[3:])
    if sum(wanted) < 2:
        return wanted
    nodes = (node for node, _ in ctx.next_functions if node is not None)
    needed = [flag and context.will_execute(next(nodes)) for flag in wanted]
    return needed if any(needed) else wanted


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, signature: Signature, *tensors: Tensor | None) -> Tensor:
        _Transformable.setup_context(ctx, (signature, *tensors), None)
        return _run(signature, *tensors)

    @staticmethod
    @context.hidden_from_dynamo
    def backward(ctx: Context, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, None, *_cotangents(ctx, upstream, _needed_now(ctx))

    @staticmethod
    @context.hidden_from_dynamo
    def jvp(ctx: Context, *tangents: Tensor | None) -> Tensor:
        signature, operands, given = ctx.signature, ctx.saved_tensors, tangents[3:]
        # torch turns forward mode off in here, which would hide the tangents of outer transforms.
        with context.forward_mode():
            duals = [each if each is None else unpack_dual(each) for each in operands]
            if context.is_transforming() and not any(d and d.tangent is not None for d in duals):
                raise RuntimeError("this torch hides nested tangents from polycore; upgrade it")
            call = Call.of(signature.by, signature.orders, [d and d.primal for d in duals])
            shares = [
                compute(signature.key, ctx.statistics, call.pushed_forward(at, t.to(call.x.dtype)))
                for at, t in enumerate(given)
                if t is not None
            ]
            return reduce(torch.add, shares)


class _Transformable(torch.autograd.Function):
    """The form that torch.func takes, which costs three times as much to call."""

    backward, jvp = staticmethod(_Differentiable.backward), staticmethod(_Differentiable.jvp)

    @staticmethod
    def forward(signature: Signature, *tensors: Tensor | None) -> Tensor:
        return _run(signature, *tensors)

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[Any, ...], output: Tensor | None) -> None:
        _save(ctx, inputs[0], inputs[1:])
        ctx.save_for_forward(*inputs[3:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def vmap(
        info: Any, axes: tuple[int | None, ...], signature: Signature, *tensors: Tensor | None
    ) -> tuple[Tensor, int]:
        statistics, call = _unflatten(signature, tensors)

        def run(each: Call) -> Tensor:
            return compute(signature.key, statistics, each)

        member_values = call.x.numel() // max(info.batch_size if axes[3] is not None else 1, 1)
        n_features, n_terms = sizes_of(signature.key)
        is_large = member_values // n_features * n_terms >= max(SMALLEST_TRANSFORMED_JOB, 1)
        return batching.batched(run, call, axes[3:], info.batch_size, is_large), 0


def _by_operator(key: str, statistics: Statistics | None, call: Call) -> Tensor:
    operators = torch.ops.polycore
    operator = operators.expand if call.by == Operand.COTANGENT else operators.gradients
    held = (None, None) if statistics is None else (statistics.means, statistics.stds)
    padding = [None] * (MOST_DIRECTIONS - len(call.directions))
    return operator(key, int(call.by), call.orders, *held, *call.operands, *padding)


def _operator(key: str, by: int, orders: list[int], *tensors: Tensor | None) -> Tensor:
    return _run(Signature(key, Operand(by), tuple(orders)), *tensors)


def _fake_operator(key: str, by: int, orders: list[int], *tensors: Tensor | None) -> Tensor:
    _, call = _unflatten(Signature(key, Operand(by), tuple(orders)), tensors)
    return call.x.new_empty(call.result_shape(sizes_of(key)[1]))


def _save_operands(ctx: Context, inputs: tuple[Any, ...], output: Tensor) -> None:
    key, by, orders, *tensors = inputs
    _save(ctx, Signature(key, Operand(by), tuple(orders)), tensors)


def _operator_backward(ctx: Context, upstream: Tensor) -> tuple[Tensor | None, ...]:
    return *[None] * 5, *_cotangents(ctx, upstream, list(ctx.needs_input_grad[5:]))


_SCHEMA = (
    "(str key, int by, int[] orders, Tensor? means, Tensor? stds, Tensor x, Tensor? weights, "
    f"Tensor? cotangent{''.join(f', Tensor? v{at}' for at in range(MOST_DIRECTIONS))}) -> Tensor"
)
for _name in ("polycore::expand", "polycore::gradients"):
    torch.library.define(_name, _SCHEMA)
    torch.library.impl(_name, ("cpu", "cuda"), _operator)
    torch.library.register_fake(_name, _fake_operator)
    torch.library.register_autograd(_name, _operator_backward, setup_context=_save_operands)
