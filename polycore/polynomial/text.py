"""A polynomial as text."""

from collections.abc import Iterable

import numpy as np

from polycore.expansion import Expansion
from polycore.terms.naming import input_names


def equation(
    basis: Expansion,
    coef: np.ndarray,
    intercept: np.ndarray,
    digits: int,
    names: Iterable[object] | None,
) -> str:
    """Centers and means keep all their digits, since most of those may cancel."""
    inputs, notes = input_names(names, basis.n_features), []
    if basis.intervals is not None:
        letter = "t"
        while any(f"{letter}{column}" in inputs for column in range(len(inputs))):
            letter += "t"
        for column in basis.plan.inputs.tolist():
            low, high = basis.intervals.ends[:, column] / 2
            shifted = _less(inputs[column], low + high)
            notes.append(f"{letter}{column} = {shifted} / {high - low:.15g}")
        inputs = [f"{letter}{column}" for column in range(len(inputs))]
    terms, weights = basis.names(inputs), np.atleast_2d(coef.T)
    for column in basis.plan.constant_columns:
        terms[column] = ""
    if basis.statistics is not None:
        terms = list(map(_less, terms, basis.statistics.means))
        weights = weights / basis.statistics.stds
    targets = ["y"] if coef.ndim == 1 else [f"y{output}" for output in range(len(weights))]
    lines = [
        f"{target} = {signed_sum([constant, *row], ['', *terms], digits)}"
        for target, row, constant in zip(targets, weights, intercept.reshape(-1), strict=True)
    ]
    return "\n".join(lines + notes)


def signed_sum(coef: Iterable[float], terms: Iterable[str], digits: int) -> str:
    """Such as "2 - x0 + 3 x0^2". The constant's name is empty, and zeros are left out."""
    parts: list[str] = []
    for number, term in zip(coef, terms, strict=True):
        if number:
            size = f"{abs(number):.{digits}g}"
            product = term if term and size == "1" else f"{size} {term}".rstrip()
            sign = "-" if number < 0 else "+"
            parts.append(f"{sign} {product}" if parts else f"{sign.strip('+')}{product}")
    return " ".join(parts) or "0"


def _less(name: str, number: float) -> str:
    return f"({name} {'-' if number > 0 else '+'} {abs(number):.15g})" if number else name
