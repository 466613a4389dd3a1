"""What a call expands by: the terms, the domain and the statistics."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from polycore.adapters.torch import context
from polycore.basis import Basis
from polycore.kernels.interface import Intervals, Statistics
from polycore.terms.plan import Plan

_FLOAT64, _copy_bytes = torch.float64, ctypes.string_at
# Converting statistics anew would be a third of a small call, so recent ones are kept. Those of
# more terms than this are not, since they would hold much memory for little gain.
_MOST_KEPT_TERMS = 4096


class TensorExpansion(NamedTuple):
    """The domain and the statistics each hold tensors, or NumPy constants if they have a memo."""

    key: str  # the terms and the family as text, which torch's compiler takes as a constant
    domain: Intervals | None = None
    statistics: Statistics | None = None
    # Once the tensors are known to be constants. Inside torch.func's rules, no one could tell.
    is_constant: bool = False

    @property
    def tensors(self) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """The domain, the means and the deviations, with None for each that is no tensor."""
        _, domain, statistics, _ = self
        ends = domain.ends if domain and domain.memo is None else None
        if statistics and statistics.memo is None:
            return ends, statistics.means, statistics.stds
        return ends, None, None

    def with_tensors(self, tensors: Sequence[Tensor | None]) -> "TensorExpansion":
        """The same, with those of three such tensors that are given."""
        ends, means, stds = tensors
        return TensorExpansion(
            self.key,
            self.domain if ends is None else Intervals(ends),
            self.statistics if means is None else Statistics(means, stds),
            self.is_constant,
        )

    def as_tensors(self, device: torch.device) -> list[Tensor | None]:
        """As `tensors`, but with the constants converted too."""
        _, domain, statistics, _ = self
        arrays = domain and domain.ends, *(statistics[:2] if statistics else (None, None))
        return [
            torch.tensor(each, device=device) if isinstance(each, np.ndarray) else each
            for each in arrays
        ]

    def copied(self) -> "TensorExpansion":
        """For a backward pass, since the tensors may be written before it runs."""
        ends, means, _ = tensors = self.tensors
        if ends is None and means is None:
            return self
        return self.with_tensors([each if each is None else each.clone() for each in tensors])

    def read(self) -> "TensorExpansion":
        """The present values as constants, unless reading them would wait or hide them from torch.

        A domain or statistics that change nothing are left out, and so cost nothing.
        """
        if context.count_dispatch_modes():
            return self
        key, domain, statistics, is_constant = self
        domain_shape, shape, domain_of, statistics_of = _readers(key)
        may_vary = context.is_transforming() or context.in_forward_mode()
        if domain and (ends := _bytes_of(domain.ends, domain_shape, may_vary)):
            domain = domain_of(ends)
        means = statistics and _bytes_of(statistics.means, shape, may_vary)
        if statistics and means and (stds := _bytes_of(statistics.stds, shape, may_vary)):
            statistics = statistics_of(means, stds)
        return TensorExpansion(key, domain, statistics, is_constant)


@cache
def _readers(key: str) -> tuple[tuple[int, int], tuple[int], Callable, Callable]:
    """The shapes of the domain and of the statistics, and what makes each from its bytes."""
    n_features, n_terms = sizes_of(key)
    if n_features + n_terms > _MOST_KEPT_TERMS:
        return (2, n_features), (n_terms,), _domain, _statistics
    return (2, n_features), (n_terms,), _kept_domain, _kept_statistics


def _bytes_of(tensor: Tensor, shape: tuple[int, ...], may_vary: bool) -> bytes | None:
    if (
        type(tensor) not in context.PLAIN_TYPES
        or tensor.requires_grad
        or (may_vary and (context.is_wrapped(tensor) or context.has_tangent(tensor)))
        or not (tensor.is_cpu and tensor.dtype is _FLOAT64 and tensor.shape == shape)
        or not tensor.is_contiguous()
    ):
        return None
    # A tensor with no memory has its offset for an address. `interop.as_array` refuses it.
    address = tensor.data_ptr()
    return _copy_bytes(address, tensor.nbytes) if address > 8 * tensor.storage_offset() else None


def _domain(data: bytes) -> Intervals | None:
    low, high = ends = np.frombuffer(data).reshape(2, -1)
    return None if (low == -1).all() and (high == 1).all() else Intervals(ends, {})


def _statistics(first: bytes, second: bytes) -> Statistics | None:
    means, stds = np.frombuffer(first), np.frombuffer(second)
    return None if not means.any() and (stds == 1).all() else Statistics(means, stds, {})


_kept_domain, _kept_statistics = lru_cache(64)(_domain), lru_cache(64)(_statistics)


# Never evicted: a captured CUDA graph keeps pointing at the plan's tables.
@cache
def plan_of(key: str) -> Plan:
    return Basis.from_text(key).plan


@context.constant_to_the_compiler
def sizes_of(key: str) -> tuple[int, int]:
    """The numbers of inputs and of terms."""
    plan = plan_of(key)
    return plan.n_features, plan.n_terms
