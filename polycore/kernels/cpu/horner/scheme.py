"""A polynomial and its derivatives as a straight-line program, by a multivariate Horner scheme.

The terms form a tree, in which a term is the product of the factors on the way to its node. A
node's value is its coefficient plus each child's value times the child's factor, so a term costs
one multiply-add. Plain powers take x one at a time, which is Horner's rule. The other families take
each factor whole, from their recurrence.

Derivatives are carried along in Taylor arithmetic: a node's *jet* maps a sorted tuple of inputs to
the Taylor coefficient for the derivative by those inputs. A jet leaves out what is zero for every
x, which saves work, and keeps NaN from reaching a derivative that does not hold its input.
"""

import itertools
import math
from collections import Counter
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

from polycore.terms.options import whole_number
from polycore.terms.plan import Plan

By: TypeAlias = tuple[int, ...]  # the inputs of one partial derivative, in rising order
Value: TypeAlias = int | float  # the position of an operation, or as a float a constant
Jet: TypeAlias = dict[By, Value]
Factor: TypeAlias = tuple[int, int]  # an input and its exponent
Path: TypeAlias = tuple[Factor, ...]

# A Taylor coefficient is multiplied by a factorial at the end, and 35! overflows float32.
HIGHEST_ORDER = 34
# LLVM takes as long to build the transposition of a column as it takes for so many operations.
_COST_OF_AN_INPUT, _COST_OF_A_RESULT = 32, 12


class Request(NamedTuple):
    """What is wanted of each output. The inputs are x, each direction, and then any cotangent."""

    orders: tuple[int, ...] = (0,)  # a result for each: all d ** order derivatives of that order
    partials: tuple[By, ...] = ((),)  # the output is first replaced by the sum of these
    directions: tuple[int, ...] = ()  # the orders of `kernels.interface.Direction`s to follow
    has_cotangent: bool = False  # a number for each row, which multiplies its results

    @classmethod
    def up_to(cls, order: object) -> "Request":
        """The value and all derivatives, up to the order that a user gave."""
        if (highest := whole_number("order", order, 0)) > 2:
            raise ValueError(f"order must be 0, 1 or 2, got {order}; `derivative` takes any order")
        return cls(tuple(range(highest + 1)))

    @classmethod
    def laplacian(cls, n_features: int) -> "Request":
        return cls(partials=tuple((column, column) for column in range(n_features)))


class Layout(NamedTuple):
    """Which numbers a program reads; see `table`."""

    dtype: np.dtype  # of the table and of the arithmetic
    is_mapped: bool
    is_centered: bool


class Program(NamedTuple):
    """An operation is a name and its arguments; `instructions.emit` says what each does."""

    operations: list[tuple]
    results: list[list[Value]]
    widths: list[int]  # the columns of each input
    shared: int  # how many numbers in the table serve all outputs
    own: int  # and how many follow for each output

    @property
    def size(self) -> int:
        """The cost of building it, in operations."""
        inputs, results = sum(self.widths), sum(map(len, self.results))
        return len(self.operations) + _COST_OF_AN_INPUT * inputs + _COST_OF_A_RESULT * results

    def most_held(self) -> int:
        """The most values that are needed at one time."""
        needed = {value for result in self.results for value in result if isinstance(value, int)}
        most = len(needed)
        for position, (name, *arguments) in reversed(list(enumerate(self.operations))):
            if position in needed:
                needed.remove(position)
                if name not in ("input", "shared", "own"):
                    needed.update(each for each in arguments if isinstance(each, int))
                most = max(most, len(needed))
        return most


class TooLarge(Exception):
    """The program would have more operations than it may."""


def write_program(plan: Plan, layout: Layout, request: Request, most: int) -> Program:
    """The program for a request. It raises `TooLarge` as soon as its size must exceed `most`."""
    d, order = plan.n_features, max(request.orders)
    highest = order + sum(request.directions) + max(map(len, request.partials))
    derivatives = d ** (order + len(request.directions)) * len(request.partials)
    if max(plan.n_terms, derivatives) > most or highest > HIGHEST_ORDER:
        raise TooLarge
    program = _Writer(plan, layout, request, most).program()
    if program.size > most:
        raise TooLarge
    return program


class _Arithmetic:
    """Lists operations. It lists none twice, and works out those on constants itself."""

    def __init__(self, most: int) -> None:
        self.positions: dict[tuple, int] = {}
        self.operations: list[tuple] = []
        self.most = most

    def operation(self, *operation: object) -> int:
        key = *operation, *map(type, operation)  # to Python, position 1 equals the constant 1.0
        if key not in self.positions:
            if len(self.operations) == self.most:
                raise TooLarge
            self.positions[key] = len(self.operations)
            self.operations.append(operation)
        return self.positions[key]

    def multiply_add(self, left: Value, right: Value, addend: Value = 0.0) -> Value:
        if isinstance(right, float):
            left, right = right, left
        if _equals(left, 0):
            return addend
        if isinstance(right, float):
            left, right = 1.0, left * right
        if not _equals(left, 1):
            if _equals(addend, 0):
                return self.operation("multiply", left, right)
            return self.operation("multiply_add", left, right, addend)
        if _equals(addend, 0):
            return right
        if isinstance(right, float) and isinstance(addend, float):
            return right + addend
        for one, other in ((addend, right), (right, addend)):
            if isinstance(one, int) and self.operations[one][0] == "multiply":
                return self.operation("multiply_add", *self.operations[one][1:], other)
        return self.operation("add", right, addend)


def _equals(value: Value, constant: float) -> bool:
    return isinstance(value, float) and value == constant


class _Writer(_Arithmetic):
    def __init__(self, plan: Plan, layout: Layout, request: Request, most: int) -> None:
        super().__init__(most)
        self.plan, self.layout, self.request = plan, layout, request
        self.terms = [tuple(term) for term in plan.factor_lists()]
        self.recurrence = plan.recurrence_table(layout.dtype).tolist()
        self.places = {column: place for place, column in enumerate(plan.inputs.tolist())}
        self.means = 3 * len(self.places) * layout.is_mapped  # where they start in the table
        self.series: dict[int, list[list[Value]]] = {}

    def program(self) -> Program:
        plan, request = self.plan, self.request
        results = [[self.entry(by) for by in self.indices(order)] for order in request.orders]
        widths = [plan.n_features] * (1 + len(request.directions)) + [1] * request.has_cotangent
        shared = self.means + (plan.n_terms + 1) * self.layout.is_centered
        return Program(self.operations, results, widths, shared, plan.n_terms + 1)

    def indices(self, order: int) -> list[By]:
        return list(itertools.product(range(self.plan.n_features), repeat=order))

    def entry(self, by: By) -> Value:
        """One number of a result."""
        total: Value = 0.0
        for partial in self.request.partials:
            total = self.multiply_add(1.0, self.along(by + partial, 0), total)
        if self.request.has_cotangent:
            cotangent = self.operation("input", 1 + len(self.request.directions), 0)
            total = self.multiply_add(total, cotangent)
        return total

    def along(self, by: By, first: int) -> Value:
        """A derivative, differentiated further along the directions from number `first` on."""
        if first == len(self.request.directions):
            return self.derivative(tuple(sorted(by)))
        total: Value = 0.0
        for column in self.places:
            slope = self.along(by + (column,) * self.request.directions[first], first + 1)
            if not _equals(slope, 0):
                step = self.operation("input", 1 + first, column)
                total = self.multiply_add(step, self.operation("unless_zero", step, slope), total)
        return total

    def derivative(self, by: By) -> Value:
        """A partial derivative by x, from the Taylor coefficient in the mapped inputs."""
        if self.layout.is_centered and not by:
            return self.centered_value()
        factorials = math.prod(map(math.factorial, Counter(by).values()))
        value = self.multiply_add(self.jet.get(by, 0.0), float(factorials))
        if _equals(value, 0):
            return value
        for column in by if self.layout.is_mapped else ():
            value = self.multiply_add(value, self.mapping(2, column))
        return self.multiply_add(value, self.gain()) if self.layout.is_centered else value

    @cached_property
    def wanted(self) -> set[By]:
        """The derivatives that the results hold, and the lower ones that lead to them."""
        orders, partials, directions, _ = self.request
        found = {
            tuple(sorted(by + partial)) for by in self.indices(max(orders)) for partial in partials
        }
        for order in directions:
            found = {tuple(sorted(by + (j,) * order)) for by in found for j in self.places}
        wanted: set[By] = set()
        while found:
            wanted |= found
            found = {by[:at] + by[at + 1 :] for by in found for at in range(len(by))}
        return wanted

    @cached_property
    def jet(self) -> Jet:
        """The jet at the root of the tree."""
        nodes, jets = self.nodes(), dict[Path, Jet]()

        def take(path: Path) -> Jet:
            if path in jets:
                return jets.pop(path)
            return {} if nodes[path] is None else {(): self.operation("own", nodes[path])}

        # Children come before their parent, the deepest first, so that few jets are held at once.
        for path in sorted(nodes.keys() - {()}, key=lambda path: (*path, (math.inf,))):
            child, (column, exponent) = take(path), path[-1]
            parent = jets[path[:-1]] = take(path[:-1])
            for order, factor in reversed(list(enumerate(self.factor(column, exponent)))):
                for by, value in child.items():
                    if (key := (column,) * order + by) in self.wanted:
                        parent[key] = self.multiply_add(factor, value, parent.get(key, 0.0))
        return take(())

    def nodes(self) -> dict[Path, int | None]:
        """The tree, with the place of each node's coefficient. The root's is the constant."""
        nodes: dict[Path, int | None] = {(): self.plan.n_terms}
        for place, path in enumerate(self.terms):
            if self.plan.options.family == "power":
                path = tuple((column, 1) for column, exponent in path for _ in range(exponent))
            if path:
                nodes[path] = place
            while (path := path[:-1]) not in nodes:
                nodes[path] = None
            if len(nodes) > self.most:
                raise TooLarge
        return nodes

    def mapping(self, row: int, column: int) -> Value:
        return self.operation("shared", row * len(self.places) + self.places[column])

    def gain(self) -> Value:
        return self.operation("shared", self.means + self.plan.n_terms)

    def factor(self, column: int, exponent: int) -> list[Value]:
        """The Taylor coefficients of a factor, from order 0 up to the highest that is wanted."""
        if column not in self.series:
            first: Value = self.operation("input", 0, column)
            if self.layout.is_mapped:
                for row in (0, 1):
                    first = self.multiply_add(-1.0, self.mapping(row, column), first)
                first = self.multiply_add(first, self.mapping(2, column))
            self.series[column] = [[1.0], [first, 1.0]]
        series = self.series[column]
        for growth, decay, shift in self.recurrence[len(series) : exponent + 1]:
            linear = self.multiply_add(growth, series[1][0], shift)
            before, last, following = [*series[-2], 0.0, 0.0], [*series[-1], 0.0], []
            for order in range(len(last)):
                if (column,) * order not in self.wanted:
                    break
                value = self.multiply_add(-decay, before[order])
                value = self.multiply_add(growth, last[order - 1] if order else 0.0, value)
                following.append(self.multiply_add(linear, last[order], value))
            series.append(following)
        return series[exponent]

    def centered_value(self) -> Value:
        """The value as a sum over the terms, each less its mean.

        Horner's scheme would sum the terms first and subtract the means after, which loses the
        digits that they share. The products are formed in the sweeps' order, so that a term which
        was constant while the statistics were measured gives exactly zero.
        """
        sums: list[Value] = [0.0] * 4  # several, so that no addition waits for the last one
        for place, term in enumerate(self.terms):
            product: Value = 1.0
            for column, exponent in reversed(term):
                product = self.multiply_add(self.factor(column, exponent)[0], product)
            centered = self.multiply_add(
                -1.0, self.operation("shared", self.means + place), product
            )
            sums.append(self.multiply_add(centered, self.operation("own", place), sums.pop(0)))
        total = sums.pop()
        for part in sums:
            total = self.multiply_add(1.0, part, total)
        return self.multiply_add(total, self.gain(), self.operation("own", self.plan.n_terms))
