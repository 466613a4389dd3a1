"""The route that a `derivatives.Call` takes, and the rules for its derivatives of every order.

Each rule is another call, which chooses its own route. No single route is right everywhere: a
classic `autograd.Function` fails under torch.func, and an operator drops forward-mode tangents.
Functions and operators take flat tensors: the expansion's three, and then `Call.operands`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from polycore import derivatives
from polycore.adapters.torch import batching, context, interop
from polycore.adapters.torch.expansions import TensorExpansion, sizes_of
from polycore.adapters.torch.lowering import lower
from polycore.derivatives import Call, Operand
from polycore.kernels.interface import MOST_DIRECTIONS

Context = Any  # autograd's, to which each function adds its own attributes
Tensors = Sequence[Tensor | None]
Route = Callable[[TensorExpansion, Call], Tensor]


def compute(expansion: TensorExpansion, call: Call) -> Tensor:
    return _route(expansion, call)(expansion, call)


def _route(expansion: TensorExpansion, call: Call) -> Route:
    """The choice for every call but one that is traced or has `lowered=True`; see docs/modes.md."""
    x, (_, domain, statistics, is_constant) = call.x, expansion
    if len(call.directions) > MOST_DIRECTIONS or not (x.is_cpu or interop.has_kernels(x.device)):
        return lower
    is_ensemble = False
    if (domain and domain.memo is None) or (statistics and statistics.memo is None):
        held = [each for each in expansion.tensors if each is not None]
        is_constant = is_constant or all([context.is_constant(each) for each in held])
        if not (is_constant and all([each.is_contiguous() for each in held])):
            return lower
        is_ensemble = any(map(context.is_vmapped, held))
    if torch.compiler.is_compiling():
        is_ordinary = all([context.is_ordinary(each) for each in call.operands if each is not None])
        is_portable = context.is_exporting() or context.is_transforming()
        return _by_operator if is_ordinary and not is_portable else lower

    # Under a dispatch mode or legacy batching, only torch's dispatcher can get at the values.
    is_recorded, is_batched = bool(context.count_dispatch_modes()), False
    is_forward, has_tangent, needs_gradient = context.in_forward_mode(), False, False
    for each in call.operands:
        if each is not None:
            if type(each) not in context.PLAIN_TYPES:
                if not context.is_ordinary(each):
                    return lower
                is_recorded = True
            is_batched |= context.is_legacy_batched(each)
            has_tangent |= is_forward and context.has_tangent(each)
            needs_gradient |= each.requires_grad
    if context.is_transforming():
        has_rules = not (is_recorded or is_batched) and context.has_only_usual_transforms()
        is_large = is_ensemble or _is_large(expansion, x)
        return _by_transformable if has_rules and is_large else lower
    if is_recorded or is_batched:
        # Legacy batching calls an operator once for each member of the batch.
        is_small = is_batched and not _is_large(expansion, x)
        return lower if has_tangent or is_small else _by_operator
    if has_tangent or (needs_gradient and torch.is_grad_enabled()):
        return _by_function
    return interop.run


def _is_large(expansion: TensorExpansion, x: Tensor) -> bool:
    n_features, n_terms = sizes_of(expansion.key)
    return derivatives.pays_for_kernels(context.count_values(x) // n_features, n_terms)


def _by_function(expansion: TensorExpansion, call: Call) -> Tensor:
    return _Differentiable.apply(expansion, call, None, None, *call.operands)


@dataclass(slots=True)
class _Constants:
    """All of a call but its tensors. Not a tuple, which torch.func would take apart every time."""

    expansion: TensorExpansion
    by: Operand
    orders: Sequence[int]

    def join(self, tensors: Tensors) -> tuple[TensorExpansion, Call]:
        return self.expansion.with_tensors(tensors[:3]), Call.of(self.by, self.orders, tensors[3:])


def _by_transformable(expansion: TensorExpansion, call: Call) -> Tensor:
    constants = _Constants(expansion._replace(is_constant=True), call.by, call.orders)
    return _Transformable.apply(constants, *expansion.tensors, *call.operands)


def _save(ctx: Context, expansion: TensorExpansion, call: Call, operands: Tensors) -> None:
    ctx.saved = expansion.copied(), call.by, call.orders
    ctx.save_for_backward(*operands)
    if context.in_forward_mode():
        ctx.save_for_forward(*operands)


def _cotangents(ctx: Context, upstream: Tensor | None, wanted: Sequence[bool]) -> Tensors:
    """One for each of the call's operands."""
    found: list[Tensor | None] = [None] * len(wanted)
    if upstream is None:
        return found
    expansion, by, orders = ctx.saved
    call = Call.of(by, orders, ctx.saved_tensors)
    for position, is_wanted in enumerate(wanted):
        if is_wanted and found[position] is None:
            pulled = call.pulled_back(position, upstream)
            route = _route(expansion, pulled)
            if route is interop.run and position == Operand.X and wanted[Operand.WEIGHTS]:
                found[:2] = interop.run(expansion, pulled, with_weights=True)
            else:
                found[position] = route(expansion, pulled)
    return found


def _needed_now(ctx: Context) -> Sequence[bool]:
    """Which gradients this very pass uses. Skipping the others halves a step on du/dx."""
    wanted = ctx.needs_input_grad[4:]
    if sum(wanted) < 2 or not context.will_execute(ctx):  # it is running, so torch cannot tell
        return wanted
    positions = [at for at, flag in enumerate(wanted) if flag]
    nodes = [node for node, _ in ctx.next_functions if node is not None]
    asked, needed = list(zip(positions, nodes, strict=True)), [False] * len(wanted)
    # One of them must be needed, and asking about a needed leaf is slow. So the likeliest comes
    # last, where it may not be asked: x while a graph is being built, and otherwise the weights.
    *others, (last, node) = reversed(asked) if torch.is_grad_enabled() else asked
    for at, other in others:
        needed[at] = context.will_execute(other)
    needed[last] = not any(needed) or context.will_execute(node)
    return needed


class _Differentiable(torch.autograd.Function):
    """Its operands start at the same argument as those of `_Transformable`, to share the rules."""

    @staticmethod
    def forward(ctx: Context, expansion: TensorExpansion, call: Call, *rest: Any) -> Tensor:
        _save(ctx, expansion, call, rest[2:])
        ctx.set_materialize_grads(False)
        return interop.run(expansion, call)

    @staticmethod
    def backward(ctx: Context, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if context.is_watched_by_dynamo():
            return torch.compiler.disable(_Differentiable.backward)(ctx, upstream)
        wanted = _needed_now(ctx)
        return None, None, None, None, *_cotangents(ctx, upstream, wanted)

    @staticmethod
    def jvp(ctx: Context, *tangents: Tensor | None) -> Tensor:
        (expansion, by, orders), operands = ctx.saved, ctx.saved_tensors
        # torch turns forward mode off in here, which would hide the tangents of outer transforms.
        with context.forward_mode():
            duals = [each if each is None else unpack_dual(each) for each in operands]
            if context.is_transforming() and not any(d and d.tangent is not None for d in duals):
                raise RuntimeError("this torch hides nested tangents from polycore; upgrade it")
            call = Call.of(by, orders, [d and d.primal for d in duals])
            shares = [
                compute(expansion, call.pushed_forward(at, tangent.to(call.x.dtype)))
                for at, tangent in enumerate(tangents[4:])
                if tangent is not None
            ]
            return reduce(torch.add, shares)


class _Transformable(torch.autograd.Function):
    """The form that torch.func takes, which costs three times as much to call."""

    backward, jvp = staticmethod(_Differentiable.backward), staticmethod(_Differentiable.jvp)

    @staticmethod
    def forward(constants: _Constants, *tensors: Tensor | None) -> Tensor:
        return interop.run(*constants.join(tensors))

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[Any, ...], output: Tensor | None) -> None:
        expansion, call = inputs[0].join(inputs[1:])
        _save(ctx, expansion, call, inputs[4:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def vmap(
        info: Any, axes: tuple[int | None, ...], constants: _Constants, *tensors: Tensor | None
    ) -> tuple[Tensor, int]:
        return batching.batched(compute, constants.join, tensors, axes[1:], info.batch_size), 0


def _by_operator(expansion: TensorExpansion, call: Call) -> Tensor:
    operators = torch.ops.polycore
    operator = operators.expand if call.by == Operand.COTANGENT else operators.gradients
    tensors = *expansion.as_tensors(call.x.device), *call.operands
    padding = [None] * (MOST_DIRECTIONS - len(call.directions))
    return operator(expansion.key, int(call.by), call.orders, *tensors, *padding)


def _from_arguments(
    key: str, by: int, orders: list[int], *tensors: Tensor | None
) -> tuple[TensorExpansion, Call]:
    return _Constants(TensorExpansion(key), Operand(by), orders).join(tensors)


def _operator(*arguments: Any) -> Tensor:
    expansion, call = _from_arguments(*arguments)
    return interop.run(expansion.read(), call)


def _fake_operator(*arguments: Any) -> Tensor:
    expansion, call = _from_arguments(*arguments)
    return call.x.new_empty(call.result_shape(sizes_of(expansion.key)[1]))


def _save_operands(ctx: Context, inputs: tuple[Any, ...], output: Tensor) -> None:
    _save(ctx, *_from_arguments(*inputs), inputs[6:])


def _operator_backward(ctx: Context, upstream: Tensor) -> tuple[Tensor | None, ...]:
    return *[None] * 6, *_cotangents(ctx, upstream, ctx.needs_input_grad[6:])


_SCHEMA = (
    "(str key, int by, int[] orders, Tensor? domain, Tensor? means, Tensor? stds, Tensor x, "
    "Tensor? weights, Tensor? cotangent"
    f"{''.join(f', Tensor? v{at}' for at in range(MOST_DIRECTIONS))}) -> Tensor"
)
for _name in ("polycore::expand", "polycore::gradients"):
    torch.library.define(_name, _SCHEMA)
    torch.library.impl(_name, ("cpu", "cuda"), _operator)
    torch.library.register_fake(_name, _fake_operator)
    torch.library.register_autograd(_name, _operator_backward, setup_context=_save_operands)
