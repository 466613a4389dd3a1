"""A CPU kernel, compiled on first use, cached on disk, and run on one thread or several.

A kernel is `function(operands, worker, workers)`, and does that worker's share of the job. The
parallel loop reaches it through a pointer, so it is compiled once, and gives the same bits on the
calling thread as in the pool.
"""

import zlib
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from numba import types
from numba.core.types.function_type import CompileResultWAP

from polycore.kernels.cpu import threads


class Kernel:
    def __init__(self, function: Any, name: str, operands: tuple[Any, ...], **options: Any) -> None:
        """`operands` are Numba types. Nothing checks that later calls keep to them."""
        self._signature = types.void(types.Tuple(operands), types.intp, types.intp)
        self._dispatcher = _dispatcher(function, name, **options)
        # The entry point itself: it takes every layout, and skips the dispatch on types.
        self._run_share = self._dispatcher.compile(self._signature)
        self._dispatcher.disable_compile()
        self._pacers: dict[int, threads.Pacer] = defaultdict(threads.Pacer)

    def __call__(self, operands: tuple[Any, ...], workers: int, work: int) -> None:
        if workers == 1:
            self._run_share(operands, 0, 1)
            return

        def on_own() -> None:
            for worker in range(workers):
                self._run_share(operands, worker, workers)

        in_pool = partial(self._run_in_pool, operands, workers)
        self._pacers[work.bit_length()].run(work, in_pool, on_own)

    @cached_property
    def _run_in_pool(self) -> Callable[..., None]:
        # With its address known, Numba does not look the function up again on every call.
        function = CompileResultWAP(self._dispatcher.overloads[self._signature.args])
        return partial(_parallel_loop(self._signature), function)


def _run_shares(kernel: Any, operands: Any, workers: int) -> None:
    for worker in numba.prange(workers):
        kernel(operands, numba.intp(worker), workers)


@cache
def _parallel_loop(signature: Any) -> Any:
    name = f"shares_{zlib.crc32(str(signature).encode()):x}"
    loop = _dispatcher(_run_shares, name, parallel=True)
    return loop.compile((types.FunctionType(signature), signature.args[0], types.intp))


@cache
def _sources_digest() -> int:
    """Numba's cache only notices edits to the entry point's own file, so names carry this."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return zlib.crc32(b"".join(source.read_bytes() for source in sources))


def _dispatcher(function: Any, name: str, **options: Any) -> Any:
    # A name gets its own cache file, so processes that compile at once cannot mix up entries.
    own = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    own.__qualname__ = f"{name}_{_sources_digest():x}"
    dispatcher = numba.njit(own, nogil=True, error_model="numpy", **options)
    with suppress(RuntimeError):  # no writable cache folder
        dispatcher.enable_caching()
    return dispatcher
