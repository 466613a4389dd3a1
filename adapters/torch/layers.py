"""The layers: their parameters, their running statistics, and how those are moved and stored."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from polycore.adapters.torch import context, statistics
from polycore.adapters.torch.keys import describe, key_of
from polycore.adapters.torch.routing import apply
from polycore.adapters.torch.scalings import (
    PLAIN_TYPES,
    on_host,
    present_precision,
    read_precision,
    remember_precision,
)
from polycore.basis import Basis
from polycore.formats import FORMAT, check_format
from polycore.statistics import moments
from polycore.statistics.moments import Moments
from polycore.terms.options import whole_number

torch.fx.wrap("apply")
_STATISTICS = "means", "stds", "spreads"


class _StandardizedTerms(nn.Module):
    """A basis with running statistics, which stay float64 whatever the model is cast to."""

    _version = FORMAT
    count: Tensor
    means: Tensor
    stds: Tensor
    spreads: Tensor  # as stds, but 0 for a constant term, so that updates can go on

    def __init__(self, basis: Basis, device: Any, dtype: torch.dtype | None) -> None:
        super().__init__()
        basis.options.check_limits()
        self.basis, self._key = basis, key_of(basis)
        self.n_features, self.n_expanded_features = basis.n_features, basis.n_terms
        self._dtype = dtype or torch.get_default_dtype()
        self._start_statistics(torch.empty(0, device=device).device)

    def _start_statistics(self, device: torch.device) -> None:
        for name, value in _as_tensors(Moments.empty(self.n_expanded_features)).items():
            self.register_buffer(name, value.to(_holder(device)))
        self._set_precision(False)

    def __setattr__(self, name: str, value: Any) -> None:
        """Statistics given by hand keep full precision too."""
        is_statistic = name in _STATISTICS and type(value) is Tensor
        super().__setattr__(name, value.double().contiguous() if is_statistic else value)
        if is_statistic and self.means.shape == self.stds.shape:
            self._note_precision()

    def update_standardization(self, x: Any, reset: bool = False, *, group: Any = None) -> None:
        """Adds a batch (..., d), a tensor or an array, to the statistics of the terms.

        Args:
            x: the batch. NaN or infinity raises `ValueError` and changes nothing.
            reset: forget earlier batches first.
            group: a `torch.distributed` group, such as `torch.distributed.group.WORLD`. All its
                ranks must make this call, and each gets the statistics of all their batches.
        """
        if group is None:
            merged = statistics.measure(x, self.basis, self._key)
        else:
            merged = statistics.measure_on_all_ranks(x, self.basis, self._key, group)
        if not reset:
            seen = Moments(int(self.count), on_host(self.means), on_host(self.spreads))
            merged = moments.merge(seen, merged)
        # In place, for captured CUDA graphs; in the mode that the buffer was made in.
        for name, value in _as_tensors(merged).items():
            buffer = getattr(self, name)
            with torch.inference_mode(buffer.is_inference()), torch.no_grad():
                buffer.copy_(value)
        self._note_precision()

    def _note_precision(self) -> None:
        held = self.means, self.stds
        has_values = all(type(each) in PLAIN_TYPES and not each.is_meta for each in held)
        self._set_precision(read_precision(*held) if has_values else self._needs_float64)

    def _set_precision(self, needs_float64: bool) -> None:
        self._needs_float64 = needs_float64  # compiled code is traced again when this changes
        self._present_precision = _precision_of(self.means, self.stds)
        remember_precision(self.means, self.stds, needs_float64)

    def _terms(self, x: Tensor, linear: tuple[Tensor, Tensor | None] | None) -> Tensor:
        needs_float64 = self._needs_float64 or (
            torch.compiler.is_compiling() and self._present_precision()
        )
        return apply(x, linear, self.means, self.stds, self._key, needs_float64, self._dtype)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        del state["_present_precision"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._present_precision = _precision_of(self.means, self.stds)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        kept = dict(self._buffers)
        self._buffers.clear()
        try:
            super()._apply(fn, recurse)
            probe = fn(torch.empty(0, dtype=self._dtype, device=kept["means"].device))  # type: ignore[union-attr]
        finally:
            self._buffers.update(kept)
        self._dtype = probe.dtype
        if self.means.is_meta and not probe.is_meta:  # `to_empty`
            self._start_statistics(probe.device)
        holder = _holder(probe.device)
        is_shared = probe.is_cpu and torch.func.debug_unwrap(probe).is_shared()
        for name, buffer in self.named_buffers(recurse=False):
            moved = buffer if buffer.device == holder else buffer.to(holder)
            self._buffers[name] = moved.share_memory_() if is_shared else moved
        if self.means is not kept["means"]:
            self._note_precision()
        return self

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, metadata: Any, *rest: Any
    ) -> None:
        check_format(metadata.get("version", 1), "state dict")
        if prefix + "squares" in state_dict:
            _convert_from_nnbma(state_dict, prefix)
        for name in _STATISTICS:
            if prefix + name in state_dict:
                state_dict[prefix + name] = state_dict[prefix + name].detach().double()
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)
        self._note_precision()

    def extra_repr(self) -> str:
        return describe(self._key)


def _holder(device: torch.device) -> torch.device:
    """Apple's GPUs have no float64."""
    return torch.device("cpu") if device.type == "mps" else device


def _precision_of(means: Tensor, stds: Tensor) -> Callable[[], bool]:
    """The compiler hides a module's buffers behind stand-ins; this keeps the real ones in view."""
    return context.constant_to_the_compiler(lambda: present_precision(means, stds, False))


def _as_tensors(state: Moments) -> dict[str, Tensor]:
    arrays = {"means": state.means, "stds": state.stds, "spreads": state.spreads}
    count = torch.tensor(state.n_rows, device="cpu")
    return {"count": count} | {name: torch.from_numpy(array) for name, array in arrays.items()}


def _convert_from_nnbma(state_dict: dict[str, Tensor], prefix: str) -> None:
    """nnbma keeps a selector matrix and the mean of squares, and 0 or NaN for a constant's std."""
    del state_dict[prefix + "squares"]
    state_dict.pop(prefix + "_mask", None)
    stds = state_dict[prefix + "stds"]
    state_dict[prefix + "spreads"] = stds.where((stds > 0) & (state_dict[prefix + "count"] > 0), 0)
    state_dict[prefix + "stds"] = stds.where(stds > 0, 1)


class PolynomialExpansion(_StandardizedTerms):
    """The polynomial terms of the last axis: (..., d) -> (..., P). It has no parameters.

    Args:
        n_features: the number of inputs, d.
        order: the degree, or a `(lowest, highest)` pair.
        device: where the statistics live.
        dtype: the result's type for integer input. Float input keeps its own.
        options: those of `polycore.Basis`.

    Attributes:
        basis: the `polycore.Basis`.
        n_expanded_features: the number of terms, P.
        means: (P,), float64. The layer returns `(term - means) / stds`; they start at 0.
        stds: (P,), float64; they start at 1.

    >>> PolynomialExpansion(3, 2)(torch.tensor([2.0, 3.0, 5.0]))
    tensor([ 2.,  3.,  5.,  4.,  6., 10.,  9., 15., 25.])
    """

    def __init__(
        self,
        n_features: int,
        order: int | Sequence[int] | None = None,
        device: Any = None,
        *,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(Basis(n_features, order, **options), device, dtype)
        self.order = order

    @staticmethod
    def expanded_features(order: int | Sequence[int], n_features: int, **options: Any) -> int:
        """The number of terms.

        >>> PolynomialExpansion.expanded_features(2, 3)
        9
        """
        return Basis(n_features, order, **options).n_terms

    def forward(self, x: Tensor) -> Tensor:
        return self._terms(x, None)


class PolynomialLinear(_StandardizedTerms):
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
        device: Any = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(Basis(n_features, order, **options), device, dtype)
        self.order, self.out_features = order, whole_number("out_features", out_features, 1)
        linear = nn.Linear(self.n_expanded_features, out_features, bias, device, dtype)
        self.weight = linear.weight
        self.register_parameter("bias", linear.bias)

    def reset_parameters(self) -> None:
        """Draws a new weight and bias. The statistics stay."""
        nn.Linear.reset_parameters(self)  # type: ignore[arg-type]

    def forward(self, x: Tensor) -> Tensor:
        return self._terms(x, (self.weight, self.bias))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, out_features={self.out_features}"
