"""Checks on arrays that hold for every framework."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def check_points(shape: Sequence[Any], n_features: int, name: str = "x") -> None:
    """The last axis must hold the inputs."""
    if len(shape) and shape[-1] == n_features:
        return
    hint = (
        f"; for a 1-D sample of one input pass {name}[:, None] or a frame"
        if len(shape) == 1
        else ""
    )
    raise ValueError(
        f"{name} has shape {tuple(shape)}, expected (..., {n_features}): "
        f"{n_features} features on the last axis{hint if n_features == 1 else ''}"
    )


def check_shape(name: str, shape: Sequence[int], expected: tuple[int, ...]) -> None:
    if tuple(shape) != expected:
        raise ValueError(f"{name} has shape {tuple(shape)}, expected {expected}")


def check_unmasked(name: str, value: Any) -> None:
    if np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries, expected none; fill them or drop their rows")


def not_real(name: str, dtype: object) -> TypeError:
    return TypeError(f"{name} has dtype {dtype}, expected real numbers: float, integer or boolean")
