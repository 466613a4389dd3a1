"""Compiles programs, keeps the latest builds, and runs them on the CPU back end's threads."""

import weakref
from collections.abc import Callable
from functools import cache, lru_cache

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.typing import Signature
from numba.extending import intrinsic

from polycore.kernels.cpu import threads
from polycore.kernels.cpu.compiled import Kernel
from polycore.kernels.cpu.horner import loop
from polycore.kernels.cpu.horner.instructions import INDEX, real_type
from polycore.kernels.cpu.horner.loop import MOST_ARRAYS
from polycore.kernels.cpu.horner.scheme import Layout, Program, Request, TooLarge, write_program
from polycore.terms.plan import Plan

# The largest program, in operations. It takes about a second to build.
MOST_OPERATIONS = 10_000
# Builds that are kept beside those which a `Polynomial` holds.
_KEPT_BUILDS = 64
# Threads share rows in multiples of this, which every tile's height divides.
_ROWS_IN_A_SHARE = 128
# An operation on a row takes a tenth of the time of writing a value, which is the unit of work.
_OPERATIONS_IN_A_VALUE = 10


class Routine:
    """A program as machine code, which is freed with this object."""

    def __init__(self, program: Program, stored: np.dtype, computed: np.dtype) -> None:
        triple, processor, features = cpu_target.target_context.codegen().magic_tuple()
        width = (64 if "+avx512f" in features else 32) // computed.itemsize
        reals = real_type(stored), real_type(computed)
        source = loop.write_loop(program, *reals, width, _vectors_in_a_tile(program))
        # A context of its own takes its constants and types with it when the routine is freed.
        context = llvm.create_context()
        target = llvm.Target.from_triple(triple)
        machine = target.create_target_machine(processor, features, opt=2, jit=True)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(source), context), machine)
        engine.finalize_object()
        weakref.finalize(self, _free, engine, context).atexit = False
        self.address = engine.get_function_address(loop.NAME)
        self.kernel, self._size = caller(stored), program.size

    def run(
        self,
        table: np.ndarray,
        outputs: int,
        inputs: list[np.ndarray],
        results: list[np.ndarray],
    ) -> None:
        """The inputs are matrices of any layout. The results are contiguous, of any shape."""
        x, flat = inputs[0], [result.reshape(-1) for result in results]
        inputs = inputs + [x] * (MOST_ARRAYS - len(inputs))
        flat += flat[:1] * (MOST_ARRAYS - len(flat))
        operands = self.address, table.view(np.uint8), outputs, *inputs, *flat
        work = len(x) * outputs * self._size // _OPERATIONS_IN_A_VALUE
        self.kernel(operands, threads.count_workers(work), work)


def _vectors_in_a_tile(program: Program) -> int:
    """A lone value waits for each multiply-add, unless other rows fill the time."""
    return 2 if sum(map(len, program.results)) == 1 else 1


@global_compiler_lock  # so that no fork comes while LLVM is in use
def _free(engine: llvm.ExecutionEngine, context: llvm.ContextRef) -> None:
    engine.close()
    context.close()


@lru_cache(maxsize=_KEPT_BUILDS)
@global_compiler_lock  # which a fork waits for
def routine_for(plan: Plan, layout: Layout, request: Request, stored: np.dtype) -> Routine | None:
    """The routine for arrays of dtype `stored`, or None if its program is too large."""
    try:
        program = write_program(plan, layout, request, MOST_OPERATIONS)
    except TooLarge:
        return None
    return Routine(program, stored, layout.dtype)


@intrinsic
def _call_routine(
    typing: object, operands: types.Tuple, start: types.Integer, stop: types.Integer
) -> tuple[Signature, Callable[..., None]]:
    """Passes the operands of `Routine.run` in the way that `loop` describes."""

    def generate(context: BaseContext, builder: ir.IRBuilder, _: object, values: list) -> None:
        parts = cgutils.unpack_tuple(builder, values[0])

        def describe(at: int, has_strides: bool = False) -> list[ir.Value]:
            array = context.make_array(operands[at])(context, builder, parts[at])
            strides = cgutils.unpack_tuple(builder, array.strides) if has_strides else []
            return [builder.ptrtoint(array.data, INDEX), *strides]

        arguments = [*describe(1), parts[2], *values[1:]]
        for at in range(2 * MOST_ARRAYS):
            arguments += describe(3 + at, has_strides=at < MOST_ARRAYS)
        builder.call(builder.inttoptr(parts[0], loop.FUNCTION_TYPE.as_pointer()), arguments)

    return types.void(operands, types.intp, types.intp), generate


def _run_share(operands: tuple, worker: int, workers: int) -> None:
    n_rows = operands[3].shape[0]
    step = -(-n_rows // (workers * _ROWS_IN_A_SHARE)) * _ROWS_IN_A_SHARE
    start, stop = step * worker, step * (worker + 1)
    _call_routine(operands, start, stop if stop < n_rows else n_rows)


@cache
def caller(stored: np.dtype) -> Kernel:
    """The one Numba kernel, which calls any routine on arrays of this dtype."""
    real = numba.from_dtype(stored)
    table = types.Array(types.uint8, 1, "C", readonly=True)
    inputs = [types.Array(real, 2, "A", readonly=True)] * MOST_ARRAYS
    operands = types.intp, table, types.intp, *inputs, *[real[::1]] * MOST_ARRAYS
    return Kernel(_run_share, f"call_routine_{stored}", operands, _nrt=False)
