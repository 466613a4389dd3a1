"""The plain ways to write the expansion, for any array library; and the floor."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np

from benchmarks.timing import Call, Case

Form = Callable[[Any], Any]
_MOST_SLICES = 80  # beyond this, compiling the levels form takes minutes


class Library(NamedTuple):
    constant: Callable[[np.ndarray], Any]
    take: Callable[[Any, Any], Any]
    concatenate: Callable[[list[Any]], Any]
    ones_like: Callable[[Any], Any]


def plain_forms(case: Case, library: Library, is_compiled: bool = False) -> dict[str, Form]:
    """Gather: a product of gathers of [1, x]. Levels: each degree from slices of the last."""
    terms = case.terms
    depth = max(map(len, terms))
    padded = np.array([[j + 1 for j in term] + [0] * (depth - len(term)) for term in terms])
    indices = [library.constant(np.ascontiguousarray(column)) for column in padded.T]

    def gather(x: Any) -> Any:
        columns = library.concatenate([library.ones_like(x[..., :1]), x])
        return functools.reduce(operator.mul, [library.take(columns, index) for index in indices])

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

    has_levels = not case.extra and not (is_compiled and case.inputs * len(starts) > _MOST_SLICES)
    return {"gather": gather} | ({"levels": levels} if has_levels else {})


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


def jax_forms(case: Case) -> dict[str, Form]:
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)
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
    size = case.rows * len(case.terms)

    def fill() -> np.ndarray:
        out = np.empty(size, case.dtype)
        _fill(out)
        return out

    return fill if size > 2**21 else None
