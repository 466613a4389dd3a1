"""A user's tensor: checking it, settling its dtype, and making a call of it."""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from polycore.adapters.torch import context, routes
from polycore.adapters.torch.expansions import TensorExpansion, plan_of, sizes_of
from polycore.adapters.torch.lowering import is_autocast, lower
from polycore.arrays.checks import check_points
from polycore.arrays.dtypes import operand_dtype
from polycore.basis import Basis
from polycore.derivatives import Call, Operand
from polycore.standardizer import Standardizer, basis_of
from polycore.terms.domains import check_resolved

_TERMS, _WIDE = Operand.COTANGENT, (torch.float32, torch.float64)
_ROUNDED_BY = "Autocast, or a model that was cast as a whole, may have rounded it."

Derive = Callable[[Call], Call]


def expand(
    x: Tensor,
    basis: Basis | Standardizer,
    *,
    statistics: tuple[Tensor, Tensor] | None = None,
    domain: Tensor | None = None,
    dtype: torch.dtype | None = None,
    lowered: bool = False,
) -> Tensor:
    """The terms of x, differentiable to any order: (..., d) -> (..., P).

    Args:
        x: floats keep their dtype.
        basis: the terms. A `Standardizer` brings its present statistics.
        statistics: `(means, stds)`, two (P,) tensors on x's device, to standardize by instead.
        domain: the lows and the highs as a (2, d) tensor on x's device, in place of the basis's.
        dtype: the result's type for integer input; torch's default if None.
        lowered: use torch's own operations, never the kernels.

    >>> expand(torch.tensor([2.0, 3.0]), polycore.Basis(2, 2))
    tensor([2., 3., 4., 6., 9.])
    """
    key, text = _texts_of(basis_of(basis))
    x = accept(x, key)
    if torch.compiler.is_compiling():
        expansion = _traceable(key, basis, x.device)
    else:
        expansion = TensorExpansion(key, basis.intervals, basis.statistics)
    if statistics is not None or domain is not None:
        given = domain, *(statistics or (None, None))
        expansion = expansion.with_tensors([_in_full_precision(each) for each in given])
    noted = text if domain is None else key
    return apply(x, expansion, noted, float_dtype(dtype), lowered)


@context.constant_to_the_compiler
def _texts_of(basis: Basis) -> tuple[str, str]:
    return basis.terms_text, basis.text


def _traceable(key: str, basis: Basis | Standardizer, device: torch.device) -> TensorExpansion:
    """The compiler takes NumPy's arrays as inputs, so it follows a `Standardizer`'s updates."""
    domain, statistics = basis.options.domain, basis.statistics
    arrays = domain, *(statistics[:2] if statistics else (None, None))
    tensors = [
        each if each is None else torch.as_tensor(each, dtype=torch.float64).to(device)
        for each in arrays
    ]
    return TensorExpansion(key).with_tensors(tensors)


def _in_full_precision(tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is None or tensor.is_mps else tensor.double()


def float_dtype(dtype: torch.dtype | None) -> torch.dtype:
    """A user's `dtype` argument."""
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype is {dtype!r}, expected a float type such as torch.float32")
    return dtype or torch.get_default_dtype()


def accept(x: object, key: str) -> Tensor:
    """x, if it is a dense tensor with the inputs on its last axis."""
    if not isinstance(x, Tensor):
        raise TypeError(f"x is a {type(x).__name__}, expected a torch.Tensor")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"x is {'nested' if x.is_nested else x.layout}, expected a dense tensor")
    if torch.jit.is_tracing():
        return x.split([sizes_of(key)[0]], -1)[0]  # a check that the trace keeps
    check_points(x.shape, sizes_of(key)[0])
    return x


def apply(
    x: Tensor,
    expansion: TensorExpansion,
    noted: str,
    integer_dtype: torch.dtype,
    lowered: bool,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    derive: Derive | None = None,
) -> Tensor:
    """The terms of an accepted x, or their weighted sums; or the call that `derive` makes of that.

    `noted` is the text of the basis with its last known domain, for when that cannot be read.
    """
    statistics = expansion.statistics
    held = statistics.means if statistics and statistics.memo is None else weight
    if not (held is None or (x.is_cpu and held.is_cpu) or x.device == held.device):
        _check_device(x, held)
    if torch.jit.is_tracing():
        lowered = True
    elif not torch.compiler.is_compiling():
        expansion = expansion.read()
    result_dtype = x.dtype
    if result_dtype not in _WIDE:
        check_digits(x, expansion, noted)
    if weight is not None or result_dtype not in _WIDE:
        x, weight, result_dtype = _in_one_dtype(x, weight, integer_dtype)
    call = Call(_TERMS, x, weight)
    out = (lower if lowered else routes.compute)(expansion, derive(call) if derive else call)
    if bias is not None:
        out = out + bias  # not in place, since a tracer may keep `out` as a constant
    return out if out.dtype == result_dtype else out.to(result_dtype)


def _check_device(x: Tensor, held: Tensor) -> None:
    if not (x.is_meta or x.is_mps):
        raise ValueError(
            f"x is on {x.device}, but the layer is on {held.device}; expected one device"
        )


def check_digits(x: Tensor, expansion: TensorExpansion, noted: str) -> None:
    """Refuses halves that cannot tell the values of the domain apart."""
    if (domain := expansion.domain) is None:
        return
    if domain.memo is None:
        _check_against_noted(noted, x.dtype)
    else:
        check_resolved(_name(x.dtype), domain.ends, plan_of(expansion.key).inputs, _ROUNDED_BY)


@context.constant_to_the_compiler
def _check_against_noted(text: str, dtype: torch.dtype) -> None:
    _check_once(text, dtype)


@lru_cache(64)
def _check_once(text: str, dtype: torch.dtype) -> None:
    if domain := (basis := Basis.from_text(text)).intervals:
        check_resolved(_name(dtype), domain.ends, basis.plan.inputs, _ROUNDED_BY)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _in_one_dtype(
    x: Tensor, weight: Tensor | None, integer_dtype: torch.dtype
) -> tuple[Tensor, Tensor | None, torch.dtype]:
    """x and the weight as the kernels take them, and the result's dtype."""
    result = x.dtype if x.is_floating_point() else integer_dtype
    if weight is not None and result != weight.dtype and not is_autocast(x):
        raise TypeError(f"x has dtype {result}, expected the weight's, {weight.dtype}")
    if result.itemsize == 2 and is_autocast(x):
        result = torch.float32
    if x.dtype != result or result not in _WIDE:
        x = x.to(_operand_dtype(x.dtype, result, weight is not None, x.is_mps))
    return x, weight if weight is None or weight.dtype == x.dtype else weight.to(x.dtype), result


@context.constant_to_the_compiler
def _operand_dtype(
    given: torch.dtype, result: torch.dtype, is_weighted: bool, is_mps: bool
) -> torch.dtype:
    name = operand_dtype("x", _name(given), _name(result), is_weighted)
    return torch.float32 if is_mps and name == "float64" else getattr(torch, name)
