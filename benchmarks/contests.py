"""What the suites' contests share: expected values, and rivals as calls. Frameworks load late."""

from functools import partial
from typing import Any

import numpy as np

import polycore
from benchmarks import rivals
from benchmarks.cases import Case
from benchmarks.timing import CHECKED_ROWS, Call
from tests import oracle


def basis_of(case: Case) -> polycore.Basis:
    return polycore.Basis(case.inputs, **case.options)


def first_terms(case: Case, x: np.ndarray) -> np.ndarray:
    return oracle.expand(x[:CHECKED_ROWS], **case.options)


def first_gradient(case: Case, x: np.ndarray, g: np.ndarray) -> np.ndarray | None:
    is_affordable = case.inputs * g.shape[1] < 3e5
    return oracle.vjp(x[:1], g[:1], **case.options) if is_affordable else None


def their_features(case: Case, x: Any, order: str = "C") -> Any:
    from sklearn.preprocessing import PolynomialFeatures

    return PolynomialFeatures(**{"include_bias": False} | case.options, order=order).fit(x)


def jitted(function: Any, *arrays: np.ndarray) -> Call:
    import jax

    compiled, given = jax.jit(function), [jax.numpy.asarray(array) for array in arrays]
    return lambda: compiled(*given).block_until_ready()


def torch_call(function: Any, x: Any, g: Any, parameters: Any = ()) -> Call:
    import torch

    inputs = [x.detach().requires_grad_(), *parameters]
    return lambda: torch.autograd.grad(function(inputs[0]), inputs, g)[0]


def host_expansions(case: Case, x: np.ndarray) -> dict[str, Call]:
    calls: dict[str, Call] = {}
    if case.suits_scikit_learn:
        calls |= {
            f"scikit-learn {o}": partial(their_features(case, x, o).transform, x) for o in "CF"
        }
    return calls | {name: partial(form, x) for name, form in rivals.numpy_forms(case).items()}


def then_dot(case: Case, x: np.ndarray, coef: np.ndarray) -> dict[str, Call]:
    calls = {n: partial(lambda f: f() @ coef, f) for n, f in host_expansions(case, x).items()}
    forms = rivals.jax_forms(case).items()
    return {**calls, **{n: jitted(lambda x, c, f=f: f(x) @ c, x, coef) for n, f in forms}}
