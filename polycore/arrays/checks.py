"""Checks on arrays that hold for every framework."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np


def check_points(shape: Sequence[int | None], n_features: int, name: str = "x") -> None:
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


def check_out(library: ModuleType, out: Any, x: Any) -> None:
    """`out` must be a writable array of `library`, NumPy or CuPy, that can take the terms of x."""
    if not isinstance(out, library.ndarray) or isinstance(out, np.ma.MaskedArray):
        raise TypeError(
            f"out is a {type(out).__name__}, expected a {library.__name__} array like x"
        )
    if out.dtype != x.dtype:
        raise TypeError(f"out has dtype {out.dtype}, expected {x.dtype}")
    repeats = any(n > 1 and step == 0 for n, step in zip(out.shape, out.strides, strict=True))
    if not getattr(out.flags, "writeable", True) or (repeats and out.size):
        raise ValueError("out is read-only or broadcast, expected a writable array")
    if library.may_share_memory(out, x) and library.shares_memory(out, x):
        raise ValueError("out overlaps x, expected separate memory")
