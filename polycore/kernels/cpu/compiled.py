"""A CPU kernel, compiled on first use, cached on disk, and run on one thread or several.

A kernel is `function(operands, worker, workers)`, and does that worker's share of the job. The
parallel loop reaches it through a pointer, so it is compiled once, and gives the same bits on the
calling thread as in the pool.
"""

import zlib
from collections import defaultdict
from collections.abc import Callable
from functools import cache, cached_property, partial
from types import FunctionType

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock
from numba.core.dispatcher import Dispatcher
from numba.core.types.function_type import CompileResultWAP
from numba.core.typing import Signature
from numba.extending import intrinsic

from polycore.kernels.cpu import disk_cache, python_pool, threads

Operands = tuple[object, ...]  # arrays and numbers, and tuples of them
Share = Callable[..., None]


class Kernel:
    @global_compiler_lock  # which a fork waits for, and so for the imports that Numba makes here
    def __init__(
        self, function: Share, name: str, operands: tuple[types.Type, ...], **options: bool
    ) -> None:
        """`operands` are Numba types. Nothing checks that later calls keep to them."""
        self._signature = types.void(types.Tuple(operands), types.intp, types.intp)
        self._dispatcher = _dispatcher(function, name, **options)
        # The entry point itself: it takes every layout, and skips the dispatch on types.
        self.run_share = self._dispatcher.compile(self._signature)
        self._dispatcher.disable_compile()
        self._pacers: dict[int, threads.Pacer] = defaultdict(threads.Pacer)

    def __call__(self, operands: Operands, workers: int, work: int) -> None:
        if workers == 1:
            self.run_share(operands, 0, 1)
            return

        def on_own() -> None:
            for worker in range(workers):
                self.run_share(operands, worker, workers)

        def in_pool() -> None:
            if threads.has_openmp():
                threads.run_in_openmp(partial(self._run_in_pool, operands, workers))
            else:
                python_pool.run(lambda worker: self.run_share(operands, worker, workers), workers)

        self._pacers[work.bit_length()].run(work, in_pool, on_own)

    @cached_property
    def _run_in_pool(self) -> Callable[..., None]:
        # With its address known, Numba does not look the function up again on every call.
        function = CompileResultWAP(self._dispatcher.overloads[self._signature.args])
        return partial(_parallel_loop(self._signature), function)


@intrinsic
def _on_stack(typing: object, value: types.Type) -> tuple[Signature, Callable[..., ir.Value]]:
    """A pointer to a copy of `value`, which lasts until the calling function returns."""

    def generate(_: object, builder: ir.IRBuilder, __: object, values: list[ir.Value]) -> ir.Value:
        return cgutils.alloca_once_value(builder, values[0])

    return types.CPointer(value)(value), generate


def _run_shares(kernel: Share, operands: Operands, workers: int) -> None:
    shared = _on_stack(operands)  # `prange` cannot take tuples within tuples
    for worker in numba.prange(workers):
        kernel(shared[0], numba.intp(worker), workers)


@cache
@global_compiler_lock
def _parallel_loop(signature: Signature) -> Callable[..., None]:
    name = f"shares_{zlib.crc32(str(signature).encode()):x}"
    loop = _dispatcher(_run_shares, name, parallel=True, _nrt=False)
    return loop.compile((types.FunctionType(signature), signature.args[0], types.intp))


def _dispatcher(function: Share, name: str, **options: bool) -> Dispatcher:
    # The name goes into the symbols, which must differ among builds loaded into one process.
    own = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    own.__qualname__ = name
    dispatcher = numba.njit(own, nogil=True, error_model="numpy", **options)
    disk_cache.enable(dispatcher)
    return dispatcher
