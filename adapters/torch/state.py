"""A module with running statistics: how they are updated, moved, stored and loaded."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from polycore.adapters.torch import batches, context
from polycore.adapters.torch.keys import describe
from polycore.basis import Basis
from polycore.formats import FORMAT, check_format
from polycore.statistics.moments import Moments
from polycore.statistics.running import Running

_VECTORS = Running._fields[1:]


class LoadedWhole(nn.Module):
    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """As `nn.Module`'s, but a state dict that is refused changes nothing."""
        before = self.state_dict(keep_vars=assign)
        if not assign:
            for name, value in before.items():
                is_filled = isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
                before[name] = value.clone() if is_filled else value
        try:
            return super().load_state_dict(state_dict, strict, assign)
        except BaseException:
            super().load_state_dict(before, False, assign)
            raise


class StandardizedTerms(LoadedWhole):
    """A basis with running statistics, which stay float64 whatever the model is cast to."""

    _version = FORMAT
    count: Tensor
    means: Tensor
    stds: Tensor
    spreads: Tensor

    def __init__(self, basis: Basis, device: torch.types.Device, dtype: torch.dtype | None) -> None:
        super().__init__()
        basis.options.check_limits()
        self.basis, self._key = basis, basis.text
        self.n_features, self.n_expanded_features = basis.n_features, basis.n_terms
        self._dtype = dtype or torch.get_default_dtype()
        self._start_statistics(torch.empty(0, device=device).device)

    def _start_statistics(self, device: torch.device) -> None:
        for name, array in Running.of(Moments.empty(self.n_expanded_features))._asdict().items():
            self.register_buffer(name, torch.tensor(array, device=_holder(device)))

    def __setattr__(self, name: str, value: Any) -> None:
        """Statistics given by hand keep full precision too."""
        is_statistic = name in _VECTORS and type(value) is Tensor
        super().__setattr__(name, value.double().contiguous() if is_statistic else value)

    def update_standardization(
        self,
        x: Tensor | ArrayLike,
        reset: bool = False,
        *,
        group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        """Adds a batch (..., d), a tensor or an array, to the statistics of the terms.

        Args:
            x: the batch. NaN or infinity raises `ValueError` and changes nothing.
            reset: forget earlier batches first.
            group: a `torch.distributed` group, such as `torch.distributed.group.WORLD`. All its
                ranks must make this call, and each gets the statistics of all their batches.
        """
        if group is None:
            batch = batches.measure(x, self.basis)
        else:
            batch = batches.measure_on_all_ranks(x, self.basis, group, self.means.device)
        check_precision(self.means, self.stds)
        buffers = [getattr(self, name) for name in Running._fields]
        running = Running.of(batch) if reset else self._checked(buffers).updated(batch)
        # In place, for captured CUDA graphs; in the mode that the buffer was made in.
        for buffer, array in zip(buffers, running, strict=True):
            with torch.inference_mode(buffer.is_inference()), torch.no_grad():
                buffer.copy_(torch.from_numpy(array))

    def _checked(self, stored: list[Tensor]) -> Running:
        arrays = (each.detach().to("cpu", torch.float64, copy=True).numpy() for each in stored)
        return Running.checked(self.n_expanded_features, *arrays)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state.pop("_needs_float64", None)  # format 1 held it
        super().__setstate__(state | {"_key": state["basis"].text})

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        kept, device = dict(self._buffers), self.means.device
        self._buffers.clear()
        try:
            super()._apply(fn, recurse)
            probe = fn(torch.empty(0, dtype=self._dtype, device=device))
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
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # Not under a key, which averaging, sharding and older checkpoints would trip over.
        if hasattr(destination, "_metadata"):
            destination._metadata.setdefault(prefix[:-1], {})["basis"] = self._key

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Tensor],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        check_format(metadata.get("version", 1), "state dict")
        if prefix + "squares" in state_dict:
            _convert_from_nnbma(state_dict, prefix)
        try:
            self._check_stored(state_dict, prefix, metadata.get("basis"))
        except ValueError as error:
            errors.append(f"{prefix[:-1] or type(self).__name__}: {error}")
            return
        for name in _VECTORS:
            if prefix + name in state_dict:
                state_dict[prefix + name] = state_dict[prefix + name].detach().double()
        super()._load_from_state_dict(
            state_dict, prefix, metadata, strict, missing, unexpected, errors
        )

    def _check_stored(self, state_dict: dict[str, Tensor], prefix: str, basis: str | None) -> None:
        own = self._parameters | self._buffers
        stored = {name: state_dict[prefix + name] for name in own if prefix + name in state_dict}
        if stored and basis is not None:
            self.basis.check_stored(basis)
        for name, value in stored.items():
            shape, held = getattr(value, "shape", None), own[name]
            if held is not None and not (isinstance(value, Tensor) and shape == held.shape):
                raise ValueError(f"size mismatch for {name}: got {shape}, expected {held.shape}")
        absent = [name for name in Running._fields if name not in stored]
        if len(absent) == len(Running._fields):
            return
        if absent:
            raise ValueError(f"the stored statistics are missing {', '.join(absent)}")
        values = [stored[name] for name in Running._fields]
        if all(context.is_plain(each) and not each.is_meta for each in values):
            is_used = self._checked(values).count > 0
            if is_used and stored["means"].itemsize < 4:
                raise ValueError(f"the statistics were rounded to {stored['means'].dtype}")

    def extra_repr(self) -> str:
        return describe(self._key)


def check_precision(means: Tensor, stds: Tensor) -> None:
    if means.dtype != torch.float64 or stds.dtype != torch.float64:
        raise TypeError(
            f"the layer's statistics were cast to {means.dtype} and {stds.dtype}, expected "
            "torch.float64; under FSDP, leave MixedPrecision's buffer_dtype as None"
        )


def _holder(device: torch.device) -> torch.device:
    """Apple's GPUs have no float64."""
    return torch.device("cpu") if device.type == "mps" else device


def _convert_from_nnbma(state_dict: dict[str, Tensor], prefix: str) -> None:
    """nnbma keeps a selector matrix and the mean of squares, and 0 or NaN for a constant's std."""
    del state_dict[prefix + "squares"]
    state_dict.pop(prefix + "_mask", None)
    stds = state_dict[prefix + "stds"]
    state_dict[prefix + "spreads"] = stds.where((stds > 0) & (state_dict[prefix + "count"] > 0), 0)
    state_dict[prefix + "stds"] = stds.where(stds > 0, 1)
