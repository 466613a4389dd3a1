"""Hard data of every kind at once. Each fit equals exact rational arithmetic in every row."""

import re
import warnings
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pytest

from polycore.adapters.sklearn import CoefficientWarning, PolynomialRegressor
from polycore.fitting.limits import OutOfReach
from tests import oracle, rational

pytestmark = pytest.mark.filterwarnings("error")

DRAWS, MOST_REFUSALS, MOST_TIES = 200, 1, 1
HARDEST = 211, 304, 317, 325, 364  # of the next 200: fill values in y, and copies beside them
FILL_VALUES = 9.97e36, -9999.0, 1e20, 999_999_999.0


class Draw(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    w: np.ndarray | None
    degree: int
    copy: np.ndarray | None  # of the first column, in other units and in float32


def draw_column(random, n):
    kinds = {
        "uniform": lambda: random.uniform(1, 2, n),
        "normal": lambda: random.normal(size=n),
        "lognormal": lambda: random.lognormal(0, random.uniform(1, 4), n),
        "decades": lambda: 10 ** random.uniform(0, random.uniform(3, 15), n),
        "offset": lambda: 10.0 ** random.integers(3, 10) + random.uniform(0, 100, n),
        "levels": lambda: random.choice(random.normal(size=3), n),
    }
    column = kinds[random.choice(list(kinds))]() * 10.0 ** random.integers(-9, 10)
    if random.random() < 0.25:
        column[random.integers(n, size=random.integers(1, 3))] = random.choice(FILL_VALUES)
    elif random.random() < 0.2:
        column[random.integers(n)] *= 10 ** random.uniform(2, 12)
    return column


def draw(seed):
    random = np.random.default_rng(seed)
    n, d = random.integers(4, 40), random.integers(1, 3)
    columns = [draw_column(random, n) for _ in range(d)]
    if random.random() < 0.3:
        columns[1:] = np.eye(3)[random.integers(3, size=n)].T[: random.integers(1, 4)]
    x = np.column_stack(columns)
    degree = int(random.integers(1, {1: 7, 2: 4}.get(x.shape[1], 3)))
    if random.random() < 0.3:
        x = x[random.integers(max(n // 3, 2), size=n)]
    copy = None
    values = np.unique(x[:, 0])
    # Values that float32 barely tells apart may rightly count as one.
    is_apart = (np.diff(values) > 1e-5 * abs(values[1:])).all() and abs(values).max() < 1e38
    if random.random() < 0.4 and is_apart:
        x[:, 0] = x[:, 0].astype(np.float32)
        copy = (x[:, 0] * 1.0937).astype(np.float32).astype(float)

    terms = oracle.expand(x / np.median(abs(x) + (x == 0), axis=0), degree=degree)
    y = random.normal(size=n)
    if random.random() < 0.6 and abs(terms).max() < 1e150:
        y = (1 + terms @ random.integers(0, 3, terms.shape[1])) * (1 + y * random.choice([0, 0.01]))
    if random.random() < 0.15:
        y[random.integers(n)] = random.choice(FILL_VALUES)
    y = np.where(y == 0, 1, y) * 10.0 ** random.integers(-30, 30)

    kinds = {
        "none": lambda: None,
        "decades": lambda: 10 ** random.uniform(-30, 30, n),
        "pinned": lambda: np.where(random.random(n) < 0.15, 10 ** random.uniform(10, 60), 1),
        "relative": lambda: np.maximum((abs(y).min() / y) ** 2, 1e-60),
        "tiny": lambda: random.uniform(1, 2, n) * 1e-200,
    }
    return Draw(x, y, kinds[random.choice(list(kinds))](), degree, copy)


def values_of_equation(equation, x):
    total = np.zeros(len(x), object)
    for part in re.split(r" (?=[+-] )", equation.removeprefix("y = ")):
        term = np.full(len(x), Fraction(-1 if part.startswith("-") else 1))
        for factor in part.lstrip("+- ").split():
            if found := re.fullmatch(r"x(\d+)(?:\^(\d+))?", factor):
                term = term * rational.design(x, [[int(found[1])] * int(found[2] or 1)])[:, 0]
            else:
                term = term * Fraction(factor)
        total = total + term
    return total.astype(float)


def exact_fit(x, y, terms, w):
    return rational.predict(x, terms, rational.least_squares(x, y, terms, w)[0])


class Tie(Exception):
    """The exact fit rests on the inputs' last bits, so a lower rank is right as well."""


def check(x, y, w, degree, copy):
    given = x if copy is None else np.column_stack([x, copy])
    model = PolynomialRegressor(degree).fit(given, y, w)
    terms = oracle.list_terms(x.shape[1], degree, include_bias=True)
    coef, rank = rational.least_squares(x, y, terms, w)
    expected = rational.predict(x, terms, coef)
    sizes = np.maximum(abs(y), abs(expected))
    allowed = 1e-8 * sizes
    if copy is not None:  # either of the two may be the true input, or anything between them
        moved = exact_fit(np.column_stack([copy, x[:, 1:]]), y, terms, w)
        allowed = 1e-4 * sizes + 10 * abs(moved - expected)
    if model.rank_ < rank - 1:
        nudged = x * (1 + 2.0**-50 * np.random.default_rng(0).normal(size=x.shape))
        if (abs(exact_fit(nudged, y, terms, w) - expected) > 1e-2 * sizes).any():
            raise Tie
    assert model.rank_ == rank - 1
    assert (abs(model.predict(given) - expected) <= allowed).all()

    if rank == len(terms) and copy is None:
        for order, values in ((1, model.gradient(x)[:, 0]), (2, model.hessian(x)[:, 0, 0])):
            slopes = rational.predict(x, *rational.derivative(terms, coef, (0,) * order))
            # Over the widest step, what is allowed here moves a row by its own tolerance.
            floor = allowed / np.ptp(x[:, 0]) ** order
            assert (abs(values - slopes) <= 1e-7 * abs(slopes) + floor).all()

    with warnings.catch_warnings(record=True, action="always") as caught:
        equation = model.equation()
    if caught:
        assert [each.category for each in caught] == [CoefficientWarning]
    else:
        misses = abs(values_of_equation(equation, given) - expected)
        assert (misses <= 1e4 * allowed + 1e-3 * np.quantile(abs(y), 0.25, method="higher")).all()


def test_every_draw_is_right_or_refused():
    refused, ties = [], []
    for seed in [*range(DRAWS), *HARDEST]:
        try:
            check(*draw(seed))
        except OutOfReach:
            refused.append(seed)
        except Tie:
            ties.append(seed)
        except AssertionError as error:
            raise AssertionError(f"draw {seed} is wrong") from error
    assert len(refused) <= MOST_REFUSALS
    assert len(ties) <= MOST_TIES
