"""A CPU kernel, compiled on first use, cached on disk, and run on one thread or several.

A kernel is `function(operands, worker, workers)`, and does that worker's share of the job. The same
machine code runs on the calling thread and in a pool, so both give the same bits.
"""

import ctypes
import gc
from collections.abc import Callable
from functools import cache, partial
from types import FunctionType

import numba
from llvmlite import ir
from llvmlite.binding import add_symbol
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.compiler_lock import global_compiler_lock
from numba.core.dispatcher import Dispatcher
from numba.core.typing import Signature
from numba.extending import intrinsic

from polycore.kernels import disk_cache
from polycore.kernels.cpu import python_pool, subroutines, threads
from polycore.kernels.cpu.simd.lanes import Intrinsic

Operands = tuple[object, ...]  # arrays and numbers, and tuples of them
Share = Callable[..., None]

for _name in ("fegetenv", "fesetenv"):
    add_symbol(_name, ctypes.cast(python_pool.C_LIBRARY[_name], ctypes.c_void_p).value)

_THREE_INTEGERS = (types.intp,) * 3
_FLOAT_SETTINGS = ir.ArrayType(ir.IntType(64), python_pool.FLOAT_SETTINGS_WORDS)


class Kernel:
    """`operands` are Numba types, which later calls must keep to. `name` identifies the build."""

    @global_compiler_lock  # which a fork waits for, and so for the imports that Numba makes here
    def __init__(
        self, function: Share, name: str, operands: tuple[types.Type, ...], _nrt: bool = True
    ) -> None:
        if numba.config.DISABLE_JIT:
            raise RuntimeError(
                "polycore's kernels cannot run as plain Python, and NUMBA_DISABLE_JIT turns "
                "Numba's compiler off; unset that variable"
            )
        # Names become symbols, which must differ among the builds that one process loads.
        share = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
        subroutines.overload(share, lambda *_: share, nrt=_nrt)
        # The disk cache looks for edits to the file that the entry point claims to be from.
        code = _enter.__code__.replace(co_filename=function.__code__.co_filename)
        entry = FunctionType(code, globals() | {"_share": share})
        entry.__qualname__, share.__qualname__ = name, f"{name}_share"
        self._dispatcher = _cached(entry, _nrt=_nrt, no_cfunc_wrapper=True)
        # The entry point itself takes every layout, and skips the dispatch on types.
        self._run = _compile(self._dispatcher, types.intp, types.Tuple(operands), *[types.intp] * 2)
        self.run_share = partial(self._run, 0)

    def __call__(self, operands: Operands, workers: int, work: int = 0) -> None:
        """`workers` is what `threads.count_workers` said of `work`."""
        if workers == 1:
            self._run(0, operands, 0, 1)
            return
        threads.run(
            lambda worker: self._run(0, operands, worker, workers),
            lambda: self._run(_parallel_loop()[0], operands, 0, workers),
            workers,
            work,
        )


_share: Share  # each kernel's copy of `_enter` has its own


def _enter(loop: int, operands: Operands, worker: int, workers: int) -> None:
    """Runs one share; or all of them, if it is given the address of the parallel loop."""
    if loop:
        _share_out(loop, _share, operands, workers)  # noqa: F821
    else:
        _share(operands, worker, workers)  # noqa: F821


def _run_shares(share: int, job: int, workers: int) -> None:
    for worker in numba.prange(workers):
        _call(share, job, worker, workers)


@cache
@global_compiler_lock
def _parallel_loop() -> tuple[int, Dispatcher]:
    """Returns its address and its owner. It is given only addresses, so it serves every kernel."""
    loop = _cached(_run_shares, parallel=True, no_cfunc_wrapper=True)
    _compile(loop, *_THREE_INTEGERS)
    built = loop.overloads[_THREE_INTEGERS]
    return built.library.get_pointer_to_function(built.fndesc.llvm_func_name), loop


def _cached(function: Share, **options: bool) -> Dispatcher:
    dispatcher = numba.njit(function, nogil=True, error_model="numpy", **options)
    disk_cache.enable(dispatcher)
    return dispatcher


def _compile(dispatcher: Dispatcher, *arguments: types.Type) -> Callable[..., None]:
    """Numba makes so many objects that collections would search the whole heap again and again."""
    was_collecting = gc.isenabled()
    try:
        gc.disable()
        return dispatcher.compile(arguments)
    finally:
        if was_collecting:
            gc.enable()


def _function_type(context: BaseContext) -> ir.FunctionType:
    return context.call_conv.get_function_type(types.void, _THREE_INTEGERS)


def _emit_call(
    context: BaseContext, builder: ir.IRBuilder, _: object, values: list[ir.Value]
) -> None:
    function = builder.inttoptr(values[0], _function_type(context).as_pointer())
    context.call_conv.call_function(builder, function, types.void, _THREE_INTEGERS, values[1:])


@intrinsic
def _call(
    typing: object, address: types.Type, a: types.Type, b: types.Type, c: types.Type
) -> Intrinsic:
    """Calls the compiled function at `address` with three integers."""
    return types.void(types.intp, *_THREE_INTEGERS), _emit_call


@intrinsic
def _share_out(
    typing: object, loop: types.Type, kernel: types.Type, operands: types.Type, workers: types.Type
) -> Intrinsic:
    """Calls the parallel loop at the address `loop`, with a function that runs one share.

    Each share takes on the caller's floating-point settings. A thread inherits those of whoever
    started it, and XLA's threads flush subnormal numbers to zero.
    """
    call = kernel.get_call_type(typing, (operands, types.intp, types.intp), {})

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
    ) -> None:
        job_type = ir.LiteralStructType([_FLOAT_SETTINGS, values[2].type])
        job = cgutils.alloca_once(builder, job_type)
        _call_c(builder, "fegetenv", job)
        builder.store(values[2], cgutils.gep_inbounds(builder, job, 0, 1))

        share = ir.Function(builder.module, _function_type(context), "share")
        share.linkage = "internal"
        inner = ir.IRBuilder(share.append_basic_block())
        address, *place = context.call_conv.get_arguments(share)
        given = inner.inttoptr(address, job.type)
        _call_c(inner, "fegetenv", own_settings := inner.alloca(_FLOAT_SETTINGS))
        _call_c(inner, "fesetenv", given)
        arguments = [inner.load(cgutils.gep_inbounds(inner, given, 0, 1)), *place]
        context.get_function(kernel, call)(inner, arguments)
        _call_c(inner, "fesetenv", own_settings)
        context.call_conv.return_native_none(inner)

        addresses = [builder.ptrtoint(each, address.type) for each in (share, job)]
        _emit_call(context, builder, None, [values[0], *addresses, values[3]])

    return types.void(types.intp, kernel, operands, types.intp), generate


def _call_c(builder: ir.IRBuilder, name: str, pointer: ir.Value) -> None:
    kind = ir.FunctionType(ir.IntType(32), [cgutils.voidptr_t])
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    builder.call(function, [builder.bitcast(pointer, cgutils.voidptr_t)])
