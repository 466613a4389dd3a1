"""Partial derivatives of a call on weighted terms, as calls along the axes of the inputs."""

from collections.abc import Iterable

import torch
from torch import Tensor

from polycore.adapters.torch import context
from polycore.derivatives import Call, Operand
from polycore.kernels.interface import Direction
from polycore.partials import parse_by


@context.constant_to_the_compiler
def orders_of(by: Iterable[int], n_features: int) -> tuple[tuple[int, int], ...]:
    """(column, order) pairs."""
    return tuple(parse_by(by, n_features).items())


def _identity(size: int, like: Tensor) -> Tensor:
    return torch.eye(size, dtype=like.dtype, device=like.device)


def derivative(orders: tuple[tuple[int, int], ...], call: Call) -> Call:
    x = call.x
    columns = torch.arange(x.shape[-1], device=x.device)
    directions = [Direction((columns == at).to(x.dtype).expand_as(x), n) for at, n in orders]
    return Call(call.by, x, call.weights, None, tuple(directions))


def laplacian(call: Call) -> Call:
    direction = Direction(call.x.new_ones(()).expand_as(call.x), 2)
    return Call(call.by, call.x, call.weights, None, (direction,))


def is_reversed(outputs: int, inputs: int) -> bool:
    """Whether one gradient for each output is cheaper than one derivative for each input."""
    return outputs < inputs


def all_of_order(order: int, call: Call) -> Call:
    """Its result is (..., k, d, ..., d) if `is_reversed`, and otherwise (..., d, ..., d, k)."""
    x, weights = call.x, call.weights
    k, d = weights.shape[0], x.shape[-1]  # type: ignore[union-attr]
    sizes = [k if is_reversed(k, d) else d, *[d] * (order - 1)]
    leading = [*x.shape[:-1], *sizes]
    copies = x[(..., *[None] * order, slice(None))].expand(*leading, d)
    units = [
        _identity(size, x).reshape(size, *[1] * (order - 1 - axis), size).expand(*leading, size)
        for axis, size in enumerate(sizes)
    ]
    directions = tuple([Direction(unit) for unit in units])
    if is_reversed(k, d):
        return Call(Operand.X, copies, weights, units[0], directions[1:])
    return Call(Operand.COTANGENT, copies, weights, None, directions)
