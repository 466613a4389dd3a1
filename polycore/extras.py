"""Naming the extra that a missing framework comes with."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def requires(*extras: str) -> Iterator[None]:
    """Wraps the imports of an optional dependency, which any one of `extras` brings."""
    try:
        yield
    except ModuleNotFoundError as error:
        commands = " or ".join(f'`pip install "polycore-features[{extra}]"`' for extra in extras)
        raise ModuleNotFoundError(
            f"{error}. This part of polycore needs the extra {' or '.join(map(repr, extras))}: "
            f"run {commands}",
            name=error.name,
        ) from error
