"""The plain ways to write the expansion, for any array library; and the floor."""

import functools
import operator
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np

from benchmarks.cases import Case
from benchmarks.timing import Call

Form = Callable[[Any], Any]
_MOST_SLICES = 80  # beyond this, compiling the levels form takes minutes
# f(n) from n, t f(n-1) and f(n-2).
_RECURRENCES: dict[str | None, Callable[[int, Any, Any], Any]] = {
    None: lambda n, rise, before: rise,
    "legendre": lambda n, rise, before: rise * (2 - 1 / n) - before * (1 - 1 / n),
    "chebyshev": lambda n, rise, before: 2 * rise - before,
    "hermite": lambda n, rise, before: rise - before * (n - 1),
}


class Library(NamedTuple):
    constant: Callable[[np.ndarray], Any]
    take: Callable[[Any, Any], Any]
    concatenate: Callable[[list[Any]], Any]
    ones_like: Callable[[Any], Any]


def _product_of_gathers(library: Library, columns_of_terms: list[list[int]]) -> Form:
    """Of an array whose column 0 holds ones."""
    depth = max(map(len, columns_of_terms))
    padded = np.array([columns + [0] * (depth - len(columns)) for columns in columns_of_terms])
    indices = [library.constant(np.ascontiguousarray(column)) for column in padded.T]
    return lambda x: functools.reduce(operator.mul, [library.take(x, index) for index in indices])


def _factors_form(case: Case, library: Library) -> dict[str, Form]:
    """Each input's polynomials by their recurrence; then, for other terms, a gather per input."""
    exponents = [Counter(term) for term in case.terms]
    highest = max(max(term.values(), default=1) for term in exponents)
    columns = [[1 + (e - 1) * case.inputs + j for j, e in term.items()] for term in exponents]
    product, step = _product_of_gathers(library, columns), _RECURRENCES[case.options.get("family")]
    low, high = case.options.get("domain", (-1, 1))

    def levels_of(x: Any) -> list[Any]:
        t = x if (low, high) == (-1, 1) else (x - (low + high) / 2) * (2 / (high - low))
        levels = [library.ones_like(t[..., :1]), t]
        for degree in range(2, highest + 1):
            levels.append(step(degree, t * levels[-1], levels[-2]))
        return levels

    if columns == [[slot] for slot in range(1, 1 + highest * case.inputs)] and highest > 1:
        return {"recurrence": lambda x: library.concatenate(levels_of(x)[1:])}
    return {"factors": lambda x: product(library.concatenate(levels_of(x)))}


def plain_forms(case: Case, library: Library, is_compiled: bool = False) -> dict[str, Form]:
    """Gather: a product of gathers of [1, x]. Levels: each degree from slices of the last."""
    terms = case.terms
    if "family" in case.options or "max_interaction" in case.options:
        return _factors_form(case, library)
    product = _product_of_gathers(library, [[j + 1 for j in term] for term in terms])

    def gather(x: Any) -> Any:
        return product(library.concatenate([library.ones_like(x[..., :1]), x]))

    # With no slices, a compiler hands back x itself, which is no new array.
    if case.extra or (is_compiled and not 0 < case.inputs * (case.degree - 1) <= _MOST_SLICES):
        return {"gather": gather}
    starts = [
        [sum(len(term) == degree and term[0] < j for term in terms) for j in range(case.inputs)]
        for degree in range(1, case.degree)
    ]

    def levels(x: Any) -> Any:
        blocks = [x]
        for firsts in starts:
            parts = [x[..., j : j + 1] * blocks[-1][..., first:] for j, first in enumerate(firsts)]
            blocks.append(library.concatenate(parts))
        return library.concatenate(blocks)

    return {"gather": gather, "levels": levels}


def numpy_forms(case: Case) -> dict[str, Form]:
    take, concatenate = (functools.partial(f, axis=-1) for f in (np.take, np.concatenate))
    forms = plain_forms(case, Library(np.asarray, take, concatenate, np.ones_like))
    return {f"NumPy {name}": form for name, form in forms.items()}


def torch_forms(case: Case, compile: bool = True, device: str = "cpu") -> dict[str, Form]:
    import torch

    library = Library(
        lambda array: torch.from_numpy(array).to(device),
        lambda x, index: x[..., index],
        lambda parts: torch.cat(parts, -1),
        torch.ones_like,
    )
    forms = {f"torch {name}": form for name, form in plain_forms(case, library).items()}
    if compile:
        torch.compiler.reset()
        for name, form in plain_forms(case, library, is_compiled=True).items():
            forms[f"torch.compile {name}"] = torch.compile(form, dynamic=False)
    return forms


def jax_forms(case: Case, x64: bool = True) -> dict[str, Form]:
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", x64)
    library = Library(
        np.asarray,
        lambda x, index: x[..., index],
        lambda parts: jnp.concatenate(parts, -1),
        jnp.ones_like,
    )
    return {f"jax.jit {name}": form for name, form in plain_forms(case, library, True).items()}


def tensorflow_forms(case: Case) -> dict[str, Form]:
    import tensorflow as tf

    take, concatenate = functools.partial(tf.gather, axis=-1), functools.partial(tf.concat, axis=-1)
    return plain_forms(case, Library(np.asarray, take, concatenate, tf.ones_like), True)


@numba.njit(parallel=True, cache=True)
def _fill(values: np.ndarray) -> None:
    for at in numba.prange(len(values)):
        values[at] = 1.5


def floor(case: Case) -> Call | None:
    """Allocating a large output and filling it on all cores."""
    size = case.rows * len(case.terms) * np.dtype(case.dtype).itemsize // 4

    def fill() -> np.ndarray:
        out = np.empty(size, np.float32)
        _fill(out)
        return out

    return fill if size > 2**21 else None
