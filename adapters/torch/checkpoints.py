"""A layer's entries in a state dict: checking them, and bringing older ones up to date.

Many checkpoints carry nothing but tensors under keys. So the terms and the family are named by a
key of their own, the *mark*, which no averaging or casting of the values can change.
"""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from polycore.adapters.torch import context
from polycore.basis import Basis
from polycore.statistics.running import Running
from polycore.terms import domains

FLOAT64_NAMES = "means", "stds", "spreads", "domain"
_MARK = re.compile("terms_[0-9a-f]{16}")


def _mark_of(basis: Basis) -> str:
    return f"terms_{basis.plan.fingerprint}"


def ends_of(basis: Basis) -> np.ndarray:
    return np.array(basis.domain) if basis.domain else domains.unit(basis.n_features)


def basis_entries(basis: Basis) -> dict[str, np.ndarray]:
    return {"domain": ends_of(basis), _mark_of(basis): np.array(0, np.int64)}


def is_readable(tensor: Tensor) -> bool:
    return context.is_plain(tensor) and not (tensor.is_meta or context.is_wrapped(tensor))


def _as_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.detach().to("cpu", torch.float64, copy=True).numpy()


def checked_statistics(tensors: Sequence[Tensor], basis: Basis) -> Running:
    return Running.checked(basis.n_terms, *map(_as_numpy, tensors))


def check_marks(names: Iterable[str], basis: Basis) -> None:
    if any(_MARK.fullmatch(name) and name != _mark_of(basis) for name in names):
        raise ValueError(
            "the state belongs to other terms or another family than this layer's "
            f"{basis.with_domain(None)}"
        )


def prepare(
    layer: nn.Module, built: Basis, state_dict: dict[str, Tensor], prefix: str, text: str | None
) -> None:
    """Makes the entries under `prefix` ready to load, or raises `ValueError`.

    `built` is the basis that the layer was built with, and `text` the one that format 2 names.
    """
    stored = {key[len(prefix) :]: state_dict[key] for key in state_dict if key.startswith(prefix)}
    check_marks(stored, built)
    if "squares" in stored:
        _convert_from_nnbma(stored)
        for name in ("squares", "_mask"):
            state_dict.pop(prefix + name, None)
    for name, held in (layer._parameters | layer._buffers).items():
        shape = getattr(stored.get(name, held), "shape", None)
        if held is not None and not (
            torch.is_tensor(stored.get(name, held)) and shape == held.shape
        ):
            raise ValueError(f"size mismatch for {name}: got {shape}, expected {held.shape}")
    if any(name in stored for name in Running._fields):
        if "domain" not in stored and _mark_of(built) not in stored:  # before format 3
            saved = built if text is None else Basis.from_text(text)
            check_marks([_mark_of(saved)], built)
            device = next(stored[name].device for name in Running._fields if name in stored)
            stored |= {k: torch.tensor(v, device=device) for k, v in basis_entries(saved).items()}
        _check_statistics(stored, built)
    if "domain" in stored and is_readable(stored["domain"]):
        stored["domain"] = _checked_domain(stored["domain"], built)
    for name in layer._buffers.keys() & stored.keys():
        value = stored[name]
        state_dict[prefix + name] = value.detach().double() if name in FLOAT64_NAMES else value


def _check_statistics(stored: dict[str, Tensor], basis: Basis) -> None:
    if absent := [name for name in (*Running._fields, "domain") if name not in stored]:
        raise ValueError(f"the stored statistics are missing {', '.join(absent)}")
    values = [stored[name] for name in Running._fields]
    if all(map(is_readable, values)):
        is_used = checked_statistics(values, basis).count > 0
        if is_used and stored["means"].itemsize < 4:
            raise ValueError(f"the statistics were rounded to {stored['means'].dtype}")


def _checked_domain(ends: Tensor, built: Basis) -> Tensor:
    """The stored domain, or the layer's own if a cast of the whole state dict only rounded that."""
    own = torch.tensor(ends_of(built))
    if torch.equal(own.to(ends.dtype), ends.cpu()):
        return own.to(ends.device)
    values = _as_numpy(ends)
    if ends.dtype != torch.float64 and not domains.survives_rounding(values, ends.itemsize):
        raise ValueError(f"the domain was rounded to {ends.dtype}; keep it in float64")
    domains.check_domain(values, built.n_features)
    return ends


def _convert_from_nnbma(stored: dict[str, Tensor]) -> None:
    """nnbma keeps a selector matrix and the mean of squares, and 0 or NaN for a constant's std."""
    stds = stored["stds"]
    stored["spreads"] = stds.where((stds > 0) & (stored["count"] > 0), 0)
    stored["stds"] = stds.where(stds > 0, 1)
