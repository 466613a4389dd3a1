"""Checks on arrays that hold for every framework. They only look at shapes."""

from collections.abc import Sequence
from typing import Any


def check_points(shape: Sequence[Any], n_features: int, name: str = "x") -> None:
    """The last axis must hold the inputs."""
    if len(shape) and shape[-1] == n_features:
        return
    hint = f"; for a 1-D sample of one input pass {name}[:, None]" if len(shape) == 1 else ""
    raise ValueError(
        f"{name} has shape {tuple(shape)}, expected (..., {n_features}): "
        f"{n_features} features on the last axis{hint if n_features == 1 else ''}"
    )


def check_shape(name: str, shape: Sequence[int], expected: tuple[int, ...]) -> None:
    if tuple(shape) != expected:
        raise ValueError(f"{name} has shape {tuple(shape)}, expected {expected}")


def not_real(name: str, dtype: object) -> TypeError:
    return TypeError(f"{name} has dtype {dtype}, expected real numbers: float, integer or boolean")
