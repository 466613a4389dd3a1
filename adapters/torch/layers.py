"""The two layers."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from polycore.adapters.torch import axes
from polycore.adapters.torch.expansions import TensorExpansion
from polycore.adapters.torch.functional import Derive, accept, apply, float_dtype
from polycore.adapters.torch.state import StandardizedTerms, check_precision
from polycore.basis import Basis
from polycore.kernels.interface import Intervals, Statistics
from polycore.polynomial import Polynomial
from polycore.standardizer import Standardizer, basis_of, expansion_of
from polycore.terms.options import is_sequence, whole_number

torch.fx.wrap("_forward")


def _forward(
    x: Tensor,
    key: str,
    noted: str,
    dtype: torch.dtype,
    lowered: bool,
    domain: Tensor,
    means: Tensor,
    stds: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    derive: Derive | None = None,
) -> Tensor:
    """Its arguments are flat, so that `torch.fx` can record it."""
    check_precision(domain, means, stds)
    expansion = TensorExpansion(key, Intervals(domain), Statistics(means, stds))
    return apply(accept(x, key), expansion, noted, dtype, lowered, weight, bias, derive)


class _Layer(StandardizedTerms):
    order: int | Sequence[int] | None

    def __init__(
        self,
        n_features: int,
        order: int | Sequence[int] | None = None,
        device: torch.types.Device = None,
        *,
        degree: int | Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        lowered: bool = False,
        **options: Any,
    ) -> None:
        if order is not None and degree is not None:
            raise ValueError("order is nnbma's word for degree; give one of them, got both")
        degree = order if degree is None else degree
        super().__init__(Basis(n_features, degree, **options), device, dtype, lowered)
        self.order = degree

    @property
    def degree(self) -> int | Sequence[int] | None:
        return self.order

    def _compute(self, x: Tensor, *weighting: Any) -> Tensor:
        held: Any = self._buffers  # as attributes, they would take a tenth of a small call
        state = held["domain"], held["means"], held["stds"]
        return _forward(x, self._key, self._text, self._dtype, self.lowered, *state, *weighting)


class PolynomialExpansion(_Layer):
    """The polynomial terms of the last axis: (..., d) -> (..., P). It has no parameters.

    Args:
        n_features: the number of inputs, d.
        order: the degree, or a `(lowest, highest)` pair. `degree=` means the same.
        device: where the domain and the statistics live.
        dtype: the result's type for integer input. Float input keeps its own.
        lowered: use torch's own operations, never the kernels.
        options: those of `polycore.Basis`.

    Attributes:
        basis: the `polycore.Basis`.
        n_expanded_features: the number of terms, P.
        domain: (2, d), float64: the lows and the highs; -1 and 1 if there is no domain.
        means: (P,), float64. The layer returns `(term - means) / stds`; they start at 0.
        stds: (P,), float64; they start at 1.

    >>> PolynomialExpansion(3, 2)(torch.tensor([2.0, 3.0, 5.0]))
    tensor([ 2.,  3.,  5.,  4.,  6., 10.,  9., 15., 25.])
    """

    @classmethod
    def from_basis(cls, basis: Basis | Standardizer, **options: Any) -> Self:
        """The layer of a `Basis`, or of a `Standardizer` with a copy of its statistics.

        The options are `device`, `dtype` and `lowered`.

        >>> PolynomialExpansion.from_basis(polycore.Basis(3, 2)).n_expanded_features
        9
        """
        return cls(**basis_of(basis).arguments(), **options)._with_statistics_of(basis)

    @staticmethod
    def expanded_features(order: int | Sequence[int], n_features: int, **options: Any) -> int:
        """The number of terms.

        >>> PolynomialExpansion.expanded_features(2, 3)
        9
        """
        return Basis(n_features, order, **options).n_terms

    def reset_parameters(self) -> None:
        """There are none, and the statistics stay. FSDP calls this after `to_empty`."""

    def forward(self, x: Tensor) -> Tensor:
        return self._compute(x)


class PolynomialLinear(_Layer):
    """`PolynomialExpansion` then `nn.Linear`, never holding all the terms: (..., d) -> (..., k).

    `weight` is (k, P) and `bias` is (k,), initialized as `nn.Linear`'s are. The other arguments
    and the statistics are those of `PolynomialExpansion`.

    >>> PolynomialLinear(3, 4, order=2)(torch.ones(10, 3)).shape
    torch.Size([10, 4])
    """

    bias: Tensor | None

    def __init__(
        self,
        n_features: int,
        out_features: int,
        order: int | Sequence[int] | None = None,
        bias: bool = True,
        *,
        device: torch.types.Device = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(n_features, order, device, dtype=dtype, **options)
        self.out_features = whole_number("out_features", out_features, 1)
        linear = nn.Linear(self.n_expanded_features, out_features, bias, device, dtype)
        self.weight = linear.weight
        self.register_parameter("bias", linear.bias)

    @classmethod
    def from_basis(cls, basis: Basis | Standardizer, out_features: int, **options: Any) -> Self:
        """As `PolynomialExpansion.from_basis`, with `bias` among the options.

        >>> PolynomialLinear.from_basis(polycore.Basis(3, 2), 4).weight.shape
        torch.Size([4, 9])
        """
        layer = cls(out_features=out_features, **basis_of(basis).arguments(), **options)
        return layer._with_statistics_of(basis)

    @classmethod
    def from_polynomial(
        cls,
        polynomial: Polynomial,
        device: torch.types.Device = None,
        dtype: torch.dtype | None = None,
    ) -> Self:
        """A trainable copy of a `polycore.Polynomial`. One output gives the shape (..., 1).

        It raises `ValueError` if `dtype`, torch's default if None, cannot hold the polynomial to
        its own precision; see `Polynomial.astype`.

        >>> p = polycore.Polynomial(polycore.Basis(1, 2), [0, 1], intercept=5)
        >>> PolynomialLinear.from_polynomial(p)(torch.tensor([3.0])).item()
        14.0
        """
        if not isinstance(polynomial, Polynomial):
            raise TypeError(
                f"polynomial is a {type(polynomial).__name__}, expected a polycore.Polynomial, "
                "such as a fitted regressor's polynomial_"
            )
        if (dtype := float_dtype(dtype)).itemsize < 4:
            raise TypeError(f"dtype is {dtype}, expected torch.float32 or torch.float64")
        rounded = polynomial.astype(f"f{dtype.itemsize}")
        bias = torch.tensor(rounded.intercept).reshape(-1)
        layer = cls.from_basis(rounded.basis, len(bias), device=device, dtype=dtype)
        weight = torch.tensor(rounded.coef.T).reshape_as(layer.weight)
        layer.load_state_dict({"weight": weight, "bias": bias}, strict=False)
        return layer

    def to_polynomial(self) -> Polynomial:
        """A `polycore.Polynomial` of the present weights, whose `coef` is (P, k).

        >>> PolynomialLinear(3, 4, degree=2).to_polynomial().coef.shape
        (9, 4)
        """
        self._run_weight_hooks()
        dtype = torch.promote_types(self.weight.dtype, torch.float32)
        coef = self.weight.detach().to("cpu", dtype, copy=True).numpy().T
        bias = 0 if self.bias is None else self.bias.tolist()
        return Polynomial(expansion_of(self.basis, self._read()), coef, bias)

    def reset_parameters(self) -> None:
        """Draws a new weight and bias. The statistics stay."""
        nn.Linear.reset_parameters(self)  # type: ignore[arg-type]

    def forward(self, x: Tensor) -> Tensor:
        return self._compute(x, self.weight, self.bias)

    def _run_weight_hooks(self) -> None:
        """Pruning and its like make the weight anew in a hook, before each call."""
        if self._forward_pre_hooks and "weight" not in self._parameters:
            self(next(self.parameters()).new_empty(0, self.n_features))

    def _derived(self, x: Tensor, derive: Derive) -> Tensor:
        self._run_weight_hooks()
        return self._compute(x, self.weight, None, derive)

    def derivative(self, x: Tensor, by: Iterable[int]) -> Tensor:
        """One partial derivative of the outputs: (..., d) -> (..., k).

        `by` is written like a term: (0, 0, 2) is twice by x0 and once by x2. This and the three
        methods below are differentiable in x and in the weight, and never hold the terms.

        >>> PolynomialLinear(3, 4, order=2).derivative(torch.ones(10, 3), (0, 2)).shape
        torch.Size([10, 4])
        """
        orders = axes.orders_of(tuple(by) if is_sequence(by) else by, self.n_features)
        return self._derived(x, partial(axes.derivative, orders)) if orders else self(x)

    def laplacian(self, x: Tensor) -> Tensor:
        """The trace of each output's Hessian, at twice the cost of a call: (..., d) -> (..., k).

        >>> PolynomialLinear(3, 4, order=2).laplacian(torch.ones(10, 3)).shape
        torch.Size([10, 4])
        """
        return self._derived(x, axes.laplacian)

    def jacobian(self, x: Tensor) -> Tensor:
        """Each output's derivative by each input: (..., d) -> (..., k, d).

        >>> PolynomialLinear(3, 4, order=2).jacobian(torch.ones(10, 3)).shape
        torch.Size([10, 4, 3])
        """
        return self._all_of_order(x, 1)

    def hessian(self, x: Tensor) -> Tensor:
        """Each output's second derivatives: (..., d) -> (..., k, d, d).

        >>> PolynomialLinear(3, 4, order=2).hessian(torch.ones(10, 3)).shape
        torch.Size([10, 4, 3, 3])
        """
        return self._all_of_order(x, 2)

    def _all_of_order(self, x: Tensor, order: int) -> Tensor:
        out = self._derived(x, partial(axes.all_of_order, order))
        is_reversed = axes.is_reversed(self.weight.shape[0], self.n_features)
        return out if is_reversed else out.movedim(-1, -1 - order)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, out_features={self.out_features}"
