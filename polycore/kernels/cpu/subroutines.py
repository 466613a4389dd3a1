"""Functions that kernels call, which Numba translates once and LLVM optimizes only in the kernel.

Numba's `register_jitable` would optimize each one and make machine code of it, and do both again
in every caller above it. That would more than double the time of a build.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from llvmlite import ir
from numba import types
from numba.core import compiler
from numba.core.base import BaseContext
from numba.core.codegen import JITCodeLibrary
from numba.core.registry import cpu_target
from numba.core.typing import Signature
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function) -> Function:
    """Lets kernels call `function`, which must allocate nothing. Python can still call it too."""
    overload(function, lambda *_: function, forceinline=True)
    return function


def overload(
    function: Callable[..., Any], choose: Callable[..., Callable[..., Any]], **flags: bool
) -> None:
    """Makes a kernel's call of `function` run what `choose` returns for the arguments' types.

    Unless that is inlined, its name and those types must identify it among all builds on disk.
    """

    @cache
    def translated(arguments: tuple[types.Type, ...]) -> compiler.CompileResult:
        return _translate(choose(*arguments), arguments, flags)

    class Typing(AbstractTemplate):
        key = function

        def generic(self, arguments: tuple[types.Type, ...], keywords: object) -> Signature:
            return translated(arguments).signature

    infer_global(function, types.Function(Typing))

    @lower_builtin(function, types.VarArg(types.Any))
    def call(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
    ) -> ir.Value:
        result = translated(signature.args)
        context.add_linking_libs([result.library])
        return context.call_internal(builder, result.fndesc, signature, values)


class _UnoptimizedLibrary(JITCodeLibrary):
    """It only collects code. Should Numba rename these steps, builds are slower but the same."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def _translate(
    function: Callable[..., Any], arguments: tuple[types.Type, ...], options: dict[str, bool]
) -> compiler.CompileResult:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    # Code that allocates must count references to arrays, which costs more than a small tile.
    flags.nrt, flags.error_model = False, "numpy"
    for name, value in options.items():
        setattr(flags, name, value)
    typing, target = cpu_target.typing_context, cpu_target.target_context
    library = _UnoptimizedLibrary(target.codegen(), function.__name__)
    return compiler.compile_extra(typing, target, function, arguments, None, flags, {}, library)
