"""The moments of a batch, on this process or on all the ranks of a group."""

from contextlib import nullcontext

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from polycore import measuring
from polycore.adapters.torch import interop
from polycore.adapters.torch.expansions import TensorExpansion
from polycore.adapters.torch.functional import accept, check_digits
from polycore.arrays.dtypes import not_real
from polycore.basis import Basis
from polycore.statistics.moments import Moments, merge


def measure(x: Tensor | ArrayLike, basis: Basis) -> Moments:
    if not isinstance(x, Tensor):
        return basis.measure(x)
    if x.is_complex():
        raise not_real("x", x.dtype)
    x = accept(x.detach(), basis.terms_text)
    check_digits(x, TensorExpansion(basis.terms_text, basis.intervals), basis.text)
    if (space := interop.space_of(x)) is None:
        x, space = x.cpu(), interop.CPU
    x = x if x.dtype is torch.float32 else x.double()
    return measuring.measure(space, basis.plan, interop.as_array(space, x), basis.intervals)


def measure_on_all_ranks(
    x: Tensor | ArrayLike,
    basis: Basis,
    group: "torch.distributed.ProcessGroup",
    device: torch.device,
) -> Moments:
    """Every rank reaches the one exchange, even with a bad batch, so that none is left waiting."""
    failure: Exception | None = None
    try:
        report: Moments | str = measure(x, basis)
    except Exception as error:
        failure, report = error, f"{type(error).__name__}: {error}"
    reports = [(basis, report)] * torch.distributed.get_world_size(group)
    # NCCL sends objects from the current device.
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        torch.distributed.all_gather_object(reports, (basis, report), group)
    if failure is not None:
        raise failure
    parts = []
    for rank, (other_basis, other) in enumerate(reports):
        if isinstance(other, str):
            raise ValueError(f"update_standardization failed on rank {rank} with {other}")
        if other_basis != basis:
            raise ValueError(f"rank {rank} has the basis {other_basis}, expected {basis}")
        parts.append(other)
    return merge(*parts)
