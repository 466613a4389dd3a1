"""Compiles programs, keeps the latest builds, and runs them on the CPU back end's threads."""

import weakref
from collections.abc import Callable
from functools import cache, lru_cache

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import NativeValue, intrinsic, models, register_model, unbox

from polycore.kernels.cpu import threads
from polycore.kernels.cpu.compiled import Kernel
from polycore.kernels.cpu.horner import loop
from polycore.kernels.cpu.horner.instructions import INDEX, real_type
from polycore.kernels.cpu.horner.loop import MOST_ARRAYS
from polycore.kernels.cpu.horner.scheme import Layout, Program, Request, TooLarge, write_program
from polycore.kernels.cpu.simd.lanes import Intrinsic
from polycore.terms.plan import Plan

# The largest program, in operations. It takes about a second to build.
MOST_OPERATIONS = 8000
# Builds that are kept beside those which a `Polynomial` holds.
_KEPT_BUILDS = 64
# Threads share rows in multiples of this, which every tile's height divides.
_ROWS_IN_A_SHARE = 128
# An operation on a row takes a sixteenth of the time of writing a value, the unit of work.
_OPERATIONS_IN_A_VALUE = 16
_SPARE_REGISTERS = 15  # for each of two vectors, of the 32 that AVX-512 has
# What follows Python's header in a `PyArrayObject`. NumPy's C API fixes this layout, on which every
# compiled extension relies, Numba too.
_ARRAY_FIELDS = ir.LiteralStructType([INDEX, ir.IntType(32), *[INDEX.as_pointer()] * 2])
_DATA, _AXES, _SHAPE, _STRIDES = range(4)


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
        # Higher levels take twice as long, and find nothing to improve in straight-line code.
        machine = target.create_target_machine(processor, features, opt=1, jit=True)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(source), context), machine)
        engine.finalize_object()
        weakref.finalize(self, _free, engine, context).atexit = False
        self._address = engine.get_function_address(loop.NAME)
        self._kernel, self._size, self.has_run = caller(), program.size, False

    def run(
        self, table: np.ndarray, outputs: int, inputs: list[np.ndarray], results: list[np.ndarray]
    ) -> None:
        """The inputs are matrices of any layout. The results are contiguous, of any shape."""
        n_rows, arrays = len(inputs[0]), [table, *_padded(inputs), *_padded(results)]
        work = n_rows * outputs * self._size // _OPERATIONS_IN_A_VALUE
        self._kernel((self._address, n_rows, outputs, *arrays), threads.count_workers(work), work)
        self.has_run = True

    def for_points(
        self, table: np.ndarray, outputs: int, shapes: list[tuple[int, ...]], dtype: np.dtype
    ) -> Callable[[np.ndarray], tuple]:
        """A function of one 1-D point, which returns new results of these shapes.

        A solver asks for a point at a time. The arithmetic is then a tenth of the call, and a loop
        in Python would cost more, so the three results are written out.
        """
        count, run, empty = len(shapes), self._kernel.run_share, np.empty
        shape, second_shape, third_shape = _padded(shapes)

        def at_point(x: np.ndarray) -> tuple:
            first = empty(shape, dtype)
            second = empty(second_shape, dtype) if count > 1 else first
            third = empty(third_shape, dtype) if count > 2 else first
            run((self._address, 1, outputs, table, x, x, x, first, second, third), 0, 1)
            return (first if shape else first[()], second, third)[:count]

        return at_point


def _padded(items: list) -> list:
    """A routine always takes `MOST_ARRAYS` inputs and results, and ignores those left over."""
    return (items * MOST_ARRAYS)[:MOST_ARRAYS]


def _vectors_in_a_tile(program: Program) -> int:
    """A second vector fills the waits for multiply-adds, if there are registers to hold it."""
    return 2 if program.most_held() <= _SPARE_REGISTERS else 1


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


class ArrayObject(types.Opaque):
    """A NumPy array, as a pointer to its Python object.

    Numba's own conversion would need a build for each dtype and each number of axes.
    """


register_model(ArrayObject)(models.OpaqueModel)
unbox(ArrayObject)(lambda kind, pointer, c: NativeValue(pointer))


@intrinsic
def _call_routine(
    typing: object, operands: types.Tuple, start: types.Integer, stop: types.Integer
) -> Intrinsic:
    """Passes the operands of `Routine.run` in the way that `loop` describes."""

    def generate(_: object, builder: ir.IRBuilder, __: object, values: list[ir.Value]) -> None:
        address, _, outputs, table, *arrays = cgutils.unpack_tuple(builder, values[0])

        def field(array: ir.Value, at: int) -> ir.Value:
            fields = builder.gep(array, [INDEX(object.__basicsize__)])
            pointer = builder.bitcast(fields, _ARRAY_FIELDS.as_pointer())
            return builder.load(cgutils.gep_inbounds(builder, pointer, 0, at))

        arguments = [field(table, _DATA), outputs, *values[1:]]
        for array in arrays[:MOST_ARRAYS]:
            strides, axes = field(array, _STRIDES), field(array, _AXES)
            last = builder.gep(strides, [builder.sub(axes, axes.type(1))])
            arguments += field(array, _DATA), builder.load(strides), builder.load(last)
        arguments += [field(array, _DATA) for array in arrays[MOST_ARRAYS:]]
        builder.call(builder.inttoptr(address, loop.FUNCTION_TYPE.as_pointer()), arguments)

    return types.void(operands, types.intp, types.intp), generate


def _run_share(operands: tuple, worker: int, workers: int) -> None:
    n_rows = operands[1]
    step = -(-n_rows // (workers * _ROWS_IN_A_SHARE)) * _ROWS_IN_A_SHARE
    start, stop = step * worker, step * (worker + 1)
    _call_routine(operands, start, stop if stop < n_rows else n_rows)


@cache
def caller() -> Kernel:
    """The one Numba kernel, which calls any routine."""
    operands = (types.intp,) * 3 + (ArrayObject("array"),) * (1 + 2 * MOST_ARRAYS)
    return Kernel(_run_share, "call_routine", operands, _nrt=False)
