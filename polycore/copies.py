"""Recognizes calls along the axes, whose results are plain partial derivatives.

A framework asks for a Jacobian or a Hessian as one call on copies of each row, with a unit vector
for each copy as its direction or its cotangent. The copies are a broadcast axis of x. A compiled
routine gives all of those derivatives from one pass over the row itself.
"""

from typing import NamedTuple

import numpy as np

from polycore.kernels.cpu.horner.scheme import By, Request
from polycore.kernels.interface import Terms


class Reduced(NamedTuple):
    """A simpler call with the same results."""

    terms: Terms
    request: Request
    cotangent: np.ndarray | None = None
    # Where each of the result's last axes, (k, d, ..., d), belongs among those of the whole call.
    axes: tuple[int, ...] = ()


def reduced(terms: Terms, cotangent: np.ndarray | None) -> Reduced | None:
    """For `evaluate`, or with a cotangent for its gradient by x. None if no routine would do.

    The directions must have x's shape, and the cotangent its leading axes.
    """
    if cotangent is None and not terms.directions:
        return Reduced(terms, Request())
    x, order, varying = terms.x, int(cotangent is not None), []
    partials: list[By] = [()]
    for direction in terms.directions:
        vector = _unbroadcast(direction.vectors)
        if vector.size == x.shape[-1] and set(vector.flat) in ({1}, {0, 1}) and len(partials) == 1:
            partials = [partials[0] + (j,) * direction.order for j in vector.nonzero()[-1].tolist()]
        else:
            varying.append(direction)
    if len(varying) + order > 2:
        return None
    request = Request((order,), tuple(partials), tuple(each.order for each in varying))
    if (varying or order) and set(request.directions) <= {1}:
        axes = [_axis_of_units(x, each.vectors) for each in varying]
        last = [x.ndim - 1]
        axes = last + axes if cotangent is None else [_axis_of_units(x, cotangent), *axes, *last]
        found = tuple(axis for axis in axes if axis is not None)
        if len(set(found)) == len(axes):
            row = tuple(0 if axis in found else slice(None) for axis in range(x.ndim - 1))
            request = Request((len(axes) - 1,), request.partials)
            return Reduced(terms._replace(x=x[row], directions=()), request, None, found)
    if cotangent is not None and cotangent.shape[-1] > 1:  # a sweep back serves all outputs at once
        return None
    terms = terms._replace(directions=tuple(varying))
    return Reduced(terms, request._replace(has_cotangent=bool(order)), cotangent)


def _unbroadcast(array: np.ndarray) -> np.ndarray:
    """A view with length 1 along each leading axis that only repeats."""
    return array[tuple(slice(None if stride else 1) for stride in array.strides[:-1])]


def _axis_of_units(x: np.ndarray, vectors: np.ndarray) -> int | None:
    """The axis along which x stays the same while the vectors run through the unit vectors."""
    size = vectors.shape[-1]
    for axis in reversed(range(x.ndim - 1)):
        if x.shape[axis] == size and (size == 1 or x.strides[axis] == 0):
            units = np.eye(size, dtype=x.dtype).reshape(size, *[1] * (x.ndim - axis - 2), size)
            if (_unbroadcast(vectors) == units).all():
                return axis
    return None
