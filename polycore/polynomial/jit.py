"""A `Polynomial` inside Numba's compiled code.

Its Numba type holds the terms, and its value is the table of numbers. The program is written into
the user's function, which therefore serves all polynomials with the same terms, holds no address,
and can be cached on disk.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.errors import RequireLiteralValue, TypingError
from numba.core.imputils import lower_constant
from numba.core.typing import Signature
from numba.extending import (
    NativeValue,
    intrinsic,
    lower_builtin,
    models,
    overload_method,
    register_jitable,
    register_model,
    unbox,
)

from polycore.kernels.cpu.horner.instructions import INDEX, emit
from polycore.kernels.cpu.horner.scheme import Layout, Request, TooLarge, write_program
from polycore.kernels.disk_cache import _SOURCE_DIGESTS
from polycore.partials import parse_by
from polycore.polynomial.evaluator import Evaluator
from polycore.standardizer import basis_of
from polycore.terms.options import Options
from polycore.terms.plan import make_plan

# No sweep can stand in here, so the limit is higher than for arrays: a build of about a minute.
MOST_OPERATIONS = 100_000
_TABLE = types.Array(types.float64, 1, "C", readonly=True)
# The user's `fastmath` would otherwise reach the program, and undo its careful subtractions.
_OPTIONS = {"jit_options": {"fastmath": False}, "prefer_literal": True}


class PolynomialType(types.Type):
    def __init__(self, options: Options, layout: Layout, outputs: tuple[int, ...]) -> None:
        self.options, self.layout, self.outputs = options, layout, outputs
        # The digest keeps a user's cached function from reading another release's table.
        terms = f"{options.n_terms} terms {make_plan(options).fingerprint}-{_SOURCE_DIGESTS['cpu']}"
        kinds = "mapped, " * layout.is_mapped + "centered, " * layout.is_centered
        super().__init__(f"Polynomial({terms}, {kinds}outputs {outputs})")

    @property
    def key(self) -> tuple[object, ...]:
        return self.name, self.options


def type_of(evaluator: Evaluator) -> PolynomialType:
    options = basis_of(evaluator.basis).with_domain(None).options
    return PolynomialType(options, evaluator.table()[0], evaluator.outputs)


@register_model(PolynomialType)
class _PolynomialModel(models.StructModel):
    def __init__(self, manager: object, kind: PolynomialType) -> None:
        super().__init__(manager, kind, [("table", _TABLE)])


@unbox(PolynomialType)
def _as_argument(kind: PolynomialType, polynomial: ir.Value, c: Any) -> NativeValue:
    array = c.pyapi.object_getattr_string(polynomial, "_numba_table")
    table = c.unbox(_TABLE, array)
    c.pyapi.decref(array)
    return NativeValue(cgutils.make_anonymous_struct(c.builder, [table.value]), table.is_error)


@lower_constant(PolynomialType)
def _as_global(
    context: BaseContext, builder: ir.IRBuilder, kind: PolynomialType, polynomial: Any
) -> ir.Value:
    table = context.make_constant_array(builder, _TABLE, polynomial._numba_table)
    return cgutils.make_anonymous_struct(builder, [table])


def _implementation(kind: PolynomialType, x: types.Type, request: Request) -> Callable[..., Any]:
    """A function of the polynomial and a point, which gives a tuple of the request's results."""
    d, real = kind.options.n_features, types.float64
    _check_point(x, d)
    try:
        program = write_program(make_plan(kind.options), kind.layout, request, MOST_OPERATIONS)
    except TooLarge:
        raise TypingError(
            f"this call on {kind.options.n_terms:,} terms is too large for compiled code, where "
            f"the limit is {MOST_OPERATIONS:,} operations; make it from Python"
        ) from None
    shapes = [kind.outputs + (d,) * order for order in request.orders]
    results = [types.Array(real, len(shape), "C") if shape else real for shape in shapes]
    wrong_length = f"x has the wrong length, expected {d}: one number for each input"

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list
    ) -> ir.Value:
        table = context.make_array(_TABLE)(context, builder, builder.extract_value(values[0], 0))
        point = [_coordinate(context, builder, x, values[1], j) for j in range(d)]
        made = [_allocate(context, builder, *each) for each in zip(results, shapes, strict=True)]
        with cgutils.for_range(builder, INDEX(math.prod(kind.outputs))) as output:
            found = emit(
                builder, program, ir.DoubleType(), table.data, output.index, lambda _, j: point[j]
            )
            for (_, data), entries in zip(made, found, strict=True):
                first = builder.gep(data, [builder.mul(output.index, INDEX(len(entries)))])
                for at, entry in enumerate(entries):
                    builder.store(entry, builder.gep(first, [INDEX(at)]))
        finished = [builder.load(data) if array is None else array for array, data in made]
        return context.make_tuple(builder, signature.return_type, finished)

    compute = intrinsic(lambda _, p, point: (types.Tuple(results)(p, point), generate))

    def checked(p: Any, point: Any) -> Any:
        if len(point) != d:
            raise ValueError(wrong_length)
        return compute(p, point)

    return register_jitable(fastmath=False)(checked)


def _check_point(x: types.Type, d: int) -> None:
    if isinstance(x, types.BaseTuple) and len(x) != d:
        raise TypingError(f"x has {len(x)} numbers, expected {d}: one for each input")
    is_vector = isinstance(x, types.List) or (isinstance(x, types.Array) and x.ndim == 1)
    numbers = [x.dtype] if is_vector else list(x) if isinstance(x, types.BaseTuple) else [None]
    if not all(isinstance(each, types.Float | types.Integer | types.Boolean) for each in numbers):
        raise TypingError(
            f"x is {x}, expected one point: in compiled code, a Polynomial takes a 1-D array, a "
            "tuple or a list of real numbers. Loop over the rows of a matrix"
        )


def _coordinate(
    context: BaseContext, builder: ir.IRBuilder, kind: types.Type, point: ir.Value, column: int
) -> ir.Value:
    """One number of a point, as float64."""
    if isinstance(kind, types.BaseTuple):  # whose numbers may differ in type
        return context.cast(
            builder, builder.extract_value(point, column), kind[column], types.float64
        )
    get_item = context.get_function(operator.getitem, kind.dtype(kind, types.intp))
    return context.cast(
        builder, get_item(builder, [point, INDEX(column)]), kind.dtype, types.float64
    )


def _allocate(
    context: BaseContext, builder: ir.IRBuilder, kind: types.Type, shape: tuple[int, ...]
) -> tuple[ir.Value | None, ir.Value]:
    """A new array and a pointer to its numbers. A single number gets a place on the stack."""
    if not shape:
        return None, cgutils.alloca_once(builder, ir.DoubleType())
    array = context.compile_internal(builder, lambda: np.empty(shape), kind(), [])
    return array, context.make_array(kind)(context, builder, array).data


def _single(kind: PolynomialType, x: types.Type, request: Request) -> Callable[..., Any]:
    compute = _implementation(kind, x, request)
    return lambda p, x: compute(p, x)[0]


@overload_method(PolynomialType, "__call__", **_OPTIONS)
def _value(p, x):  # type: ignore[no-untyped-def]
    return _single(p, x, Request())


@lower_builtin(PolynomialType, PolynomialType, types.Any)
def _call(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list) -> Any:
    """Numba finds the type of `p(x)` from the method above, but looks for its code here."""
    return context.compile_internal(builder, lambda p, x: p.__call__(x), signature, values)


@overload_method(PolynomialType, "jacobian", **_OPTIONS)
def _jacobian(p, x):  # type: ignore[no-untyped-def]
    return _single(p, x, Request((1,)))


@overload_method(PolynomialType, "hessian", **_OPTIONS)
def _hessian(p, x):  # type: ignore[no-untyped-def]
    return _single(p, x, Request((2,)))


@overload_method(PolynomialType, "laplacian", **_OPTIONS)
def _laplacian(p, x):  # type: ignore[no-untyped-def]
    return _single(p, x, Request.laplacian(p.options.n_features))


@overload_method(PolynomialType, "derivative", **_OPTIONS)
def _derivative(p, x, by):  # type: ignore[no-untyped-def]
    if not isinstance(by, types.BaseTuple):
        raise TypingError(f"by is {by}, expected a tuple of columns, such as (0, 0, 2)")
    orders = Counter(parse_by([_constant("by", each) for each in by], p.options.n_features))
    compute = _implementation(p, x, Request(partials=(tuple(orders.elements()),)))
    return lambda p, x, by: compute(p, x)[0]


@overload_method(PolynomialType, "derivatives", **_OPTIONS)
def _derivatives(p, x, order=1):  # type: ignore[no-untyped-def]
    compute = _implementation(p, x, Request.up_to(_constant("order", order)))
    return lambda p, x, order=1: compute(p, x)


def _constant(name: str, number: Any) -> int:
    """The value of an argument that chooses the program."""
    if isinstance(number, types.Omitted):
        return number.value
    if isinstance(number, types.Type) and not isinstance(number, types.IntegerLiteral):
        raise RequireLiteralValue(f"in compiled code, {name} must be written out as a constant")
    return getattr(number, "literal_value", number)
