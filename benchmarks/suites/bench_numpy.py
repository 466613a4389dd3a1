"""`Basis` and `Standardizer` on NumPy arrays."""

from functools import partial

import numpy as np

import polycore
from benchmarks import rivals
from benchmarks.cases import MEDIUM, UNUSUAL, USUAL, VARIED, Case, large
from benchmarks.contests import (
    basis_of,
    first_gradient,
    first_terms,
    host_expansions,
    jitted,
    then_dot,
    torch_call,
)
from benchmarks.tables import Race
from benchmarks.timing import AFTER_BLAS, Call, Contest
from tests import oracle


def numpy_expand(case: Case, with_jax: bool = True) -> Contest:
    x = case.points()
    calls = host_expansions(case, x)
    if with_jax:
        calls |= {name: jitted(form, x) for name, form in rivals.jax_forms(case).items()}
    ours = partial(basis_of(case).expand, x)
    return Contest(ours, calls, first_terms(case, x), rivals.floor(case))


def numpy_jvp(case: Case) -> Contest:
    import jax
    import torch

    x, v = case.points(), case.random(case.inputs, 1)
    calls = {
        name: jitted(lambda x, v, form=form: jax.jvp(form, (x,), (v,))[1], x, v)
        for name, form in rivals.jax_forms(case).items()
    }
    pair = (torch.from_numpy(x),), (torch.from_numpy(v),)
    for name, form in rivals.torch_forms(case, compile=False).items():
        calls[name] = partial(lambda form: torch.func.jvp(form, *pair)[1], form)
    expected = oracle.jvp(x[:1], v[:1], **case.options) if case.inputs < 50 else None
    return Contest(partial(basis_of(case).jvp, x, v), calls, expected)


def numpy_vjp(case: Case, compile: bool = True) -> Contest:
    import jax
    import torch

    x, g = case.points(), case.random(len(case.terms), 1)
    calls = {
        name: jitted(lambda x, g, form=form: jax.vjp(form, x)[1](g)[0], x, g)
        for name, form in rivals.jax_forms(case).items()
    }
    for name, form in rivals.torch_forms(case, compile).items():
        calls[name] = torch_call(form, torch.from_numpy(x), torch.from_numpy(g))
    return Contest(partial(basis_of(case).vjp, x, g), calls, first_gradient(case, x, g))


def numpy_update(case: Case) -> Contest:
    from sklearn.preprocessing import StandardScaler

    x, basis = case.points(), basis_of(case)
    first = case.options.get("include_bias", 0)  # we leave the bias's mean at 0
    calls: dict[str, Call] = {
        name: partial(lambda expand: StandardScaler().partial_fit(expand()).mean_[first:], expand)
        for name, expand in host_expansions(case, x).items()
    }
    alone = {name: value for name, value in case.options.items() if name in ("family", "domain")}
    expected = oracle.expand(x, terms=[case.terms[first]], **alone).mean(axis=0)
    return Contest(lambda: polycore.Standardizer(basis).update(x).means[first:], calls, expected)


def numpy_evaluate(case: Case) -> Contest:
    x, coef = case.points(), case._replace(rows=1).random(len(case.terms), 1)[0]
    ours = partial(basis_of(case).evaluate, x, coef)
    return Contest(ours, then_dot(case, x, coef), first_terms(case, x) @ coef, pause=AFTER_BLAS)


def beside_plain_powers(case: Case, is_backward: bool = False) -> Contest:
    """The rival is our own plain expansion of as many values."""
    plain = case._replace(extra=())
    plain = plain._replace(rows=case.rows * len(case.terms) // len(plain.terms))
    calls: list[Call] = []
    for each in (case, plain):
        operands = [each.points(), *([each.random(len(each.terms), 1)] if is_backward else [])]
        calls.append(
            partial(basis_of(each).vjp if is_backward else basis_of(each).expand, *operands)
        )
    return Contest(calls[0], {"plain powers": calls[1]}, None)


def numpy_legendre(case: Case) -> Contest:
    x = case.points()
    theirs = partial(np.polynomial.legendre.legvander, x[:, 0], case.degree)
    return Contest(partial(basis_of(case).expand, x), {"legvander": theirs}, first_terms(case, x))


TITLE = "NumPy"
TABLES = [
    Race("`expand`, large", numpy_expand, USUAL + UNUSUAL, 3, first_call=1.2, bar="NumPy expand"),
    Race("`expand`, 1 to 8 MB", numpy_expand, MEDIUM, 2.5),
    Race("`expand`, one row", numpy_expand, [Case(1, 4, 3)], 2),
    Race("`jvp`", numpy_jvp, USUAL[:2], 4),
    Race("`vjp`", numpy_vjp, USUAL, 4),
    Race("`vjp`, one input", numpy_vjp, [large(1, 25)], 2),
    Race("`evaluate`", numpy_evaluate, [*USUAL[:2], large(1, 25)], 8),
    Race("`Standardizer.update`", numpy_update, USUAL[:2], 4),
    Race("`expand`, families and chosen terms", beside_plain_powers, VARIED, 1 / 1.5),
    Race(
        "`vjp`, families and chosen terms",
        partial(beside_plain_powers, is_backward=True),
        VARIED,
        1 / 1.5,
    ),
    Race(
        "Legendre, one input",
        numpy_legendre,
        [large(1, 25, "float64", family="legendre", include_bias=True)],
        5,
    ),
]
