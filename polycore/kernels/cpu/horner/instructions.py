"""A program as LLVM instructions, on plain numbers or on vectors with a lane for each row."""

from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from polycore.kernels.cpu.horner.scheme import Program, Value

INDEX, _LANE = ir.IntType(64), ir.IntType(32)


def real_type(dtype: np.dtype) -> ir.Type:
    return ir.DoubleType() if dtype.itemsize == 8 else ir.FloatType()


def emit(
    builder: ir.IRBuilder,
    program: Program,
    kind: ir.Type,
    table: ir.Value,
    output: ir.Value,
    read: Callable[[int, int], ir.Value],
) -> list[list[ir.Value]]:
    """Computes the results for one output, as values of type `kind`.

    `read(input, column)` gives an input's value. The roundings do not depend on `kind`, so a row
    has the same bits alone as in a vector.
    """
    is_vector = isinstance(kind, ir.VectorType)
    real = kind.element if is_vector else kind
    name = f"llvm.fmuladd.{f'v{kind.count}' if is_vector else ''}{real.intrinsic_name}"
    fused = cgutils.get_or_insert_function(builder.module, ir.FunctionType(kind, [kind] * 3), name)
    start = builder.add(builder.mul(output, INDEX(program.own)), INDEX(program.shared))
    sections = {"shared": table, "own": builder.gep(table, [start])}
    values: list[ir.Value] = []

    def value_of(value: Value) -> ir.Value:
        if isinstance(value, int):
            return values[value]
        return kind([real(value)] * kind.count) if is_vector else real(value)

    def spread(number: ir.Value) -> ir.Value:
        if not is_vector:
            return number
        single = builder.insert_element(ir.VectorType(real, 1)(ir.Undefined), number, _LANE(0))
        return builder.shuffle_vector(single, single, ir.VectorType(_LANE, kind.count)(None))

    def unless_zero(gate: ir.Value, value: ir.Value) -> ir.Value:
        zero = value_of(0.0)
        return builder.select(builder.fcmp_ordered("==", gate, zero), zero, value)

    arithmetic = {
        "add": builder.fadd,
        "multiply": builder.fmul,
        "multiply_add": lambda *operands: builder.call(fused, operands),
        "unless_zero": unless_zero,
    }
    for name, *arguments in program.operations:
        if name == "input":
            values.append(read(*arguments))
        elif name in sections:
            values.append(spread(builder.load(builder.gep(sections[name], [INDEX(*arguments)]))))
        else:
            values.append(arithmetic[name](*map(value_of, arguments)))
    return [list(map(value_of, result)) for result in program.results]
