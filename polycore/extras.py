"""Naming the extra that a missing framework comes with."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def requires(extra: str) -> Iterator[None]:
    """Wraps the imports of an optional dependency."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}. This part of polycore needs the extra '{extra}': "
            f"install polycore-features[{extra}]",
            name=error.name,
        ) from error
