"""Any `derivatives.Call` on the kernels, wrapped as its context needs, with rules of every order.

Each rule is another call, which chooses its own wrapping. No single one is right everywhere:
a classic `autograd.Function` fails under torch.func, and an operator drops forward-mode tangents.
Functions and operators take `Call.operands` last, as flat tensors.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from polycore.adapters.torch import batching, context, interop
from polycore.adapters.torch.keys import Signature, plan_of, sizes_of
from polycore.adapters.torch.lowering import lower
from polycore.derivatives import Call, Operand
from polycore.kernels.interface import MOST_DIRECTIONS, Statistics

# Under a transform, a Function costs as much as the lowered form does for this many terms.
SMALLEST_TRANSFORMED_JOB = 2**16
_RULED_TRANSFORMS = {"Vmap", "Grad", "Jvp"}

Context = Any  # autograd's, to which each function adds its own attributes
Tensors = Sequence[Tensor | None]


def compute(key: str, statistics: Statistics | None, call: Call) -> Tensor:
    """A call with statistics that are constants, on a device with kernels."""
    return _route(key, call)(key, statistics, call)


def _route(key: str, call: Call) -> Callable[[str, Statistics | None, Call], Tensor]:
    if len(call.directions) > MOST_DIRECTIONS:
        return lower
    if torch.compiler.is_compiling():
        return _by_operator
    # Only torch's dispatcher can get at the values of what is opaque.
    is_opaque, is_batched = bool(context.count_dispatch_modes()), False
    is_forward, has_tangent, needs_gradient = context.in_forward_mode(), False, False
    for each in call.operands:
        if each is not None:
            is_opaque |= type(each) not in context.PLAIN_TYPES
            is_batched |= context.is_legacy_batched(each)
            has_tangent |= is_forward and context.has_tangent(each)
            needs_gradient |= each.requires_grad
    if context.is_transforming():
        has_rules = not (is_opaque or is_batched) and context.transforms() <= _RULED_TRANSFORMS
        return _by_transformable if has_rules else lower
    if is_opaque or is_batched:
        # Legacy batching calls an operator once for each member of the batch.
        return lower if has_tangent or (is_batched and is_small(key, call.x)) else _by_operator
    return _by_function if has_tangent or (needs_gradient and torch.is_grad_enabled()) else _bare


def _bare(key: str, statistics: Statistics | None, call: Call) -> Tensor:
    return interop.run(plan_of(key), statistics, call)


def _by_function(key: str, statistics: Statistics | None, call: Call) -> Tensor:
    return _Differentiable.apply(key, statistics, call, *call.operands)


def _by_transformable(key: str, statistics: Statistics | None, call: Call) -> Tensor:
    recalled = statistics if statistics and statistics.memo else None
    held = statistics[:2] if statistics and not recalled else (None, None)
    signature = Signature(key, call.by, call.orders, recalled)
    return _Transformable.apply(signature, *held, *call.operands)


def is_small(key: str, x: Tensor) -> bool:
    """With the rows of every `vmap` around it."""
    n_features, n_terms = sizes_of(key)
    values = math.prod(torch.func.debug_unwrap(x).shape) // n_features * n_terms
    return values < SMALLEST_TRANSFORMED_JOB


def _unflatten(signature: Signature, tensors: Tensors) -> tuple[Statistics | None, Call]:
    means, stds, *operands = tensors
    statistics = signature.recalled if means is None else Statistics(means, stds)
    return statistics, Call.of(signature.by, signature.orders, operands)


def _run(signature: Signature, *tensors: Tensor | None) -> Tensor:
    return _bare(signature.key, *_unflatten(signature, tensors))


def _save(
    ctx: Context, key: str, statistics: Statistics | None, call: Call, operands: Tensors
) -> None:
    ctx.saved = key, statistics and interop.snapshot(statistics), call.by, call.orders
    ctx.save_for_backward(*operands)
    if context.in_forward_mode():
        ctx.save_for_forward(*operands)


def _cotangents(ctx: Context, upstream: Tensor | None, wanted: Sequence[bool]) -> Tensors:
    """One for each of the call's operands."""
    found: list[Tensor | None] = [None] * len(wanted)
    if upstream is None:
        return found
    key, statistics, by, orders = ctx.saved
    call = Call.of(by, orders, ctx.saved_tensors)
    for position, is_wanted in enumerate(wanted):
        if is_wanted and found[position] is None:
            pulled = call.pulled_back(position, upstream)
            route = _route(key, pulled)
            if route is _bare and position == 0 and wanted[1]:
                found[:2] = interop.run(plan_of(key), statistics, pulled, with_weights=True)
            else:
                found[position] = route(key, statistics, pulled)
    return found


def _needed_now(ctx: Context, wanted: Sequence[bool]) -> Sequence[bool]:
    """This very pass may not use every gradient: du/dx needs none by the weights."""
    if not context.will_execute(ctx):  # it is running, so torch can no longer tell
        return wanted
    positions = [at for at, flag in enumerate(wanted) if flag]
    nodes = [node for node, _ in ctx.next_functions if node is not None]
    asked, needed = list(zip(positions, nodes, strict=True)), [False] * len(wanted)
    # A yes can be slow, and one is certain. So the likeliest comes last: x while a graph is being
    # built, and otherwise what follows it.
    *others, (last, node) = reversed(asked) if torch.is_grad_enabled() else asked
    for at, other in others:
        needed[at] = context.will_execute(other)
    needed[last] = not any(needed) or context.will_execute(node)
    return needed


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, key: str, statistics: Statistics | None, call: Call, *operands: Tensor | None
    ) -> Tensor:
        _save(ctx, key, statistics, call, operands)
        ctx.set_materialize_grads(False)
        return interop.run(plan_of(key), statistics, call)

    @staticmethod
    def backward(ctx: Context, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if context.is_watched_by_dynamo():
            return torch.compiler.disable(_Differentiable.backward)(ctx, upstream)
        wanted = ctx.needs_input_grad[3:]
        wanted = _needed_now(ctx, wanted) if sum(wanted) > 1 else wanted
        return None, None, None, *_cotangents(ctx, upstream, wanted)

    @staticmethod
    def jvp(ctx: Context, *tangents: Tensor | None) -> Tensor:
        (key, statistics, by, orders), operands, given = ctx.saved, ctx.saved_tensors, tangents[3:]
        # torch turns forward mode off in here, which would hide the tangents of outer transforms.
        with context.forward_mode():
            duals = [each if each is None else unpack_dual(each) for each in operands]
            if context.is_transforming() and not any(d and d.tangent is not None for d in duals):
                raise RuntimeError("this torch hides nested tangents from polycore; upgrade it")
            call = Call.of(by, orders, [d and d.primal for d in duals])
            shares = [
                compute(key, statistics, call.pushed_forward(at, t.to(call.x.dtype)))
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
        _save(ctx, inputs[0].key, *_unflatten(inputs[0], inputs[1:]), inputs[3:])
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
    _save(ctx, key, *_unflatten(Signature(key, Operand(by), tuple(orders)), tensors), tensors[2:])


def _operator_backward(ctx: Context, upstream: Tensor) -> tuple[Tensor | None, ...]:
    return *[None] * 5, *_cotangents(ctx, upstream, ctx.needs_input_grad[5:])


_SCHEMA = (
    "(str key, int by, int[] orders, Tensor? means, Tensor? stds, Tensor x, Tensor? weights, "
    f"Tensor? cotangent{''.join(f', Tensor? v{at}' for at in range(MOST_DIRECTIONS))}) -> Tensor"
)
for _name in ("polycore::expand", "polycore::gradients"):
    torch.library.define(_name, _SCHEMA)
    torch.library.impl(_name, ("cpu", "cuda"), _operator)
    torch.library.register_fake(_name, _fake_operator)
    torch.library.register_autograd(_name, _operator_backward, setup_context=_save_operands)
