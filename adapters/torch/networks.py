"""Networks, with the constructors and state-dict keys of nnbma's."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from polycore.adapters.torch.layers import PolynomialExpansion
from polycore.adapters.torch.state import LoadedWhole
from polycore.basis import Basis
from polycore.standardizer import Standardizer, basis_of
from polycore.terms.options import whole_number


class FullyConnected(nn.Module):
    """Linear layers with an activation between them: (..., sizes[0]) -> (..., sizes[-1]).

    Args:
        layers_sizes: the widths, from the input's to the output's.
        activation: one module, applied after every layer but the last.
        batch_norm: normalize before each activation.

    >>> FullyConnected([9, 16, 1], torch.nn.ELU())(torch.ones(5, 9)).shape
    torch.Size([5, 1])
    """

    def __init__(
        self, layers_sizes: Iterable[int], activation: nn.Module, batch_norm: bool = False
    ) -> None:
        super().__init__()
        sizes = [whole_number("a size in layers_sizes", size, 1) for size in layers_sizes]
        if len(sizes) < 2:
            raise ValueError(
                f"layers_sizes is {sizes}, expected an input and an output size at least"
            )
        if isinstance(activation, type) or not callable(activation):
            raise TypeError(f"activation is {activation!r}, expected a module such as nn.ELU()")
        self.layers_sizes, self.input_features, self.output_features = sizes, sizes[0], sizes[-1]
        self.activation, self.batch_norm = activation, batch_norm
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(before, after, bias=False), nn.BatchNorm1d(after))
            if batch_norm
            else nn.Linear(before, after)
            for before, after in pairwise(sizes[:-1])
        )
        self.output_layer = nn.Linear(sizes[-2], sizes[-1])

    def forward(self, x: Tensor) -> Tensor:
        # BatchNorm1d would take a middle axis for the features.
        hidden = x.reshape(-1, x.shape[-1]) if self.batch_norm else x
        for layer in self.layers:
            hidden = self.activation(layer(hidden))
        out = self.output_layer(hidden)
        return out.reshape(*x.shape[:-1], self.output_features) if self.batch_norm else out


class PolynomialNetwork(LoadedWhole):
    """A `PolynomialExpansion` (`.poly`) in front of any module (`.subnetwork`), for (..., d).

    The subnetwork takes `PolynomialExpansion.expanded_features(order, input_features)` inputs.
    The options are those of `PolynomialExpansion`.

    >>> network = PolynomialNetwork(3, 2, torch.nn.Linear(9, 1))
    >>> network(torch.ones(5, 3)).shape
    torch.Size([5, 1])
    """

    def __init__(
        self,
        input_features: int,
        order: int | Sequence[int] | None = None,
        subnetwork: nn.Module | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if not isinstance(subnetwork, nn.Module):
            raise TypeError(f"subnetwork is a {type(subnetwork).__name__}, expected an nn.Module")
        self.poly = PolynomialExpansion(input_features, order, **options)
        self.input_features, self.order = input_features, self.poly.order
        self.subnetwork = subnetwork
        self._handover = (
            f"the expansion of {input_features} inputs gives the subnetwork "
            f"{self.poly.n_expanded_features} features"
        )
        size = _declared_size(subnetwork, 0, ("input_features", "in_features", "n_features"))
        if size and size != self.poly.n_expanded_features:
            raise ValueError(f"{self._handover}, but the subnetwork takes {size}")

    @classmethod
    def from_basis(cls, basis: Basis | Standardizer, subnetwork: nn.Module, **options: Any) -> Self:
        """As `PolynomialExpansion.from_basis`, in front of the subnetwork.

        >>> network = PolynomialNetwork.from_basis(polycore.Basis(3, 2), torch.nn.Linear(9, 1))
        """
        options |= basis_of(basis).arguments()
        network = cls(options.pop("n_features"), None, subnetwork, **options)
        network.poly._with_statistics_of(basis)
        return network

    @property
    def output_features(self) -> int | None:
        """The subnetwork's number of outputs, or None if it declares none."""
        names = "output_features", "out_features", "n_expanded_features"
        return _declared_size(self.subnetwork, -1, names)

    def update_standardization(
        self,
        x: Tensor | ArrayLike,
        reset: bool = False,
        *,
        group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        """Calls `self.poly.update_standardization`."""
        self.poly.update_standardization(x, reset, group=group)

    def forward(self, x: Tensor) -> Tensor:
        terms = self.poly(x)
        try:
            # nnbma's networks have a `__call__` of their own, which turns gradients off.
            if type(self.subnetwork).__call__ is nn.Module.__call__:
                return self.subnetwork(terms)
            return nn.Module.__call__(self.subnetwork, terms)
        except RuntimeError as error:  # not every module declares its input size
            error.add_note(f"In PolynomialNetwork, {self._handover}.")
            raise


def _declared_size(module: nn.Module, end: int, names: tuple[str, ...]) -> int | None:
    """The size that a module declares at its first or last end, if it does. A lazy one says 0."""
    if isinstance(module, nn.Sequential):
        layers = [layer for layer in module if not isinstance(layer, nn.Dropout | nn.Identity)]
        return _declared_size(layers[end], end, names) if layers else None
    sizes = (getattr(module, name, None) for name in names)
    return next((size for size in sizes if isinstance(size, int)), None)
