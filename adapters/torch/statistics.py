"""The moments of a batch, on this process or on all the ranks of a group."""

from typing import Any

import torch

from polycore.adapters.torch.keys import plan_of
from polycore.adapters.torch.routing import accept, has_kernels
from polycore.adapters.torch.spaces import space_of
from polycore.basis import Basis
from polycore.statistics import moments
from polycore.statistics.moments import Moments


def measure(x: Any, basis: Basis, key: str) -> Moments:
    if not isinstance(x, torch.Tensor):
        return basis.measure(x)
    x = accept(x.detach(), key).resolve_neg()
    x = x if x.is_floating_point() else x.double()
    x = x if has_kernels(x) else x.cpu()
    return moments.measure(space_of(x), plan_of(key), x.float() if x.itemsize < 4 else x)


def measure_on_all_ranks(x: Any, basis: Basis, key: str, group: Any) -> Moments:
    """Every rank reaches the one exchange, even with a bad batch, so that none is left waiting."""
    failure: Exception | None = None
    try:
        report: Moments | str = measure(x, basis, key)
    except Exception as error:
        failure, report = error, f"{type(error).__name__}: {error}"
    reports: list[Any] = [None] * torch.distributed.get_world_size(group)
    torch.distributed.all_gather_object(reports, (key, report), group)
    if failure is not None:
        raise failure
    for rank, (other_key, other) in enumerate(reports):
        if isinstance(other, str):
            raise ValueError(f"update_standardization failed on rank {rank} with {other}")
        if other_key != key:
            raise ValueError(f"rank {rank} has the basis {other_key}, expected {key}")
    return moments.merge(*(other for _, other in reports))
