"""Compiled kernels on disk, for both back ends. A fault in the cache costs only a compilation.

Numba chooses the folder and serializes a build, but its own files will not do: it notices edits
only to the entry point's file, raises on a cut file or a full disk, and runs damaged machine code.
Here a build is one file, with a checksum, named after the sources that it was made from.
"""

import hashlib
import pickle
import sys
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import llvmlite
import numba
import numpy as np
from numba.core import serialize
from numba.core.caching import FunctionCache
from numba.core.dispatcher import Dispatcher

# What a kernel may call or take a constant from, beside its own back end and its own file.
_SHARED_SOURCES = "kernels/*.py", "terms/**/*.py", "statistics/**/*.py"
# Seconds for which builds of other sources stay, since another environment may be using them.
_STALE_AFTER = 24 * 3600
_CHECKSUM_BYTES = 8

_Built = TypeVar("_Built")


def enable(dispatcher: Dispatcher) -> None:
    """Makes the dispatcher of a CPU kernel load and save its builds, if a folder is writable."""
    with suppress(RuntimeError, OSError):
        dispatcher._cache = _Cache(dispatcher.py_func, "cpu")  # type: ignore[attr-defined]


def load_or_build(back_end: str, key: object, build: Callable[[], _Built]) -> _Built:
    """Returns `build()`, or what it returned in an earlier process.

    `back_end` is "cpu" or "cuda", and `build` is a function in that package whose result can be
    pickled. `repr(key)` must tell all that the result depends on, other than the sources.
    """
    files = None
    with suppress(Exception):
        files = _Cache(build, back_end)._cache_file
        if (built := files.load(key)) is not None:
            return built
    built = build()
    if files is not None:
        with suppress(Exception):
            files.save(key, built)
    return built


class _Cache(FunctionCache):
    def __init__(self, function: Callable[..., object], back_end: str) -> None:
        super().__init__(function)
        name = function.__qualname__.replace(".<locals>", "")  # Windows forbids the brackets
        stamp = repr(self._impl.locator.get_source_stamp())
        self._cache_file = _Files(Path(self.cache_path), _SOURCE_DIGESTS[back_end], name, stamp)

    def load_overload(self, signature: object, context: object) -> object:
        with suppress(Exception):
            return super().load_overload(signature, context)
        return None

    def save_overload(self, signature: object, build: object) -> None:
        with suppress(Exception):
            super().save_overload(signature, build)


class _Files:
    """One function's builds. Numba's `key` holds the signature, the processor and the closure."""

    def __init__(self, folder: Path, sources_digest: str, name: str, source_stamp: str) -> None:
        self._folder, self._sources_digest = folder, sources_digest
        self._name, self._source_stamp = name, source_stamp.encode()

    def load(self, key: object) -> Any:
        content = self._path(key).read_bytes()
        checksum, build = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        return pickle.loads(build) if checksum == self._checksum(key, build) else None

    def save(self, key: object, data: object) -> None:
        self._remove_stale()
        path, build = self._path(key), serialize.dumps(data)
        unfinished = path.with_suffix(f".{uuid.uuid4().hex[:8]}.build")
        try:
            unfinished.write_bytes(self._checksum(key, build) + build)
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)

    def _path(self, key: object) -> Path:
        variant = _digest(repr(key).encode()).hex()
        return self._folder / f"{self._sources_digest}-{self._name}-{variant}.build"

    def _checksum(self, key: object, build: bytes) -> bytes:
        return _digest(self._path(key).name.encode(), self._source_stamp, build)

    def _remove_stale(self) -> None:
        oldest = time.time() - _STALE_AFTER
        for path in self._folder.glob("*.build"):
            with suppress(OSError):  # another process was first, or it is another user's
                if not path.name.startswith(self._sources_digest) and path.stat().st_mtime < oldest:
                    path.unlink()


def _digest(*parts: bytes) -> bytes:
    return hashlib.blake2b(b"\0".join(parts), digest_size=_CHECKSUM_BYTES).digest()


def _digest_sources(back_end: str) -> str:
    package, patterns = Path(__file__).parents[1], [*_SHARED_SOURCES, f"kernels/{back_end}/**/*.py"]
    paths = sorted(path for pattern in patterns for path in package.glob(pattern))
    # Editors leave files such as ".#plan.py", which are no modules and may not be readable.
    sources = (path.read_bytes() for path in paths if path.stem.isidentifier())
    versions = sys.version, numba.__version__, llvmlite.__version__, np.__version__
    return _digest(*map(str.encode, versions), *sources).hex()


# Taken on import: after an upgrade, a running process must not save old code under the new name.
_SOURCE_DIGESTS = {back_end: _digest_sources(back_end) for back_end in ("cpu", "cuda")}
