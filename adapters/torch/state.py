"""A module that holds a domain and statistics: how they are updated, moved and loaded."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from polycore.adapters.torch import batches, checkpoints, context
from polycore.adapters.torch.functional import float_dtype
from polycore.basis import Basis
from polycore.formats import FORMAT, check_format
from polycore.standardizer import Standardizer, running_of
from polycore.statistics.running import Running
from polycore.terms import domains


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
    """A basis whose domain and statistics are buffers, in float64 whatever the model is cast to."""

    _version = FORMAT
    count: Tensor
    means: Tensor
    stds: Tensor
    spreads: Tensor
    domain: Tensor
    lowered = False

    def __init__(
        self, basis: Basis, device: torch.types.Device, dtype: torch.dtype | None, lowered: bool
    ) -> None:
        super().__init__()
        basis.options.check_limits()
        self.n_features, self.n_expanded_features = basis.n_features, basis.n_terms
        self.lowered, self._dtype, self._built = lowered, float_dtype(dtype), basis
        self._note(basis)
        self._start_buffers(torch.empty(0, device=device).device)

    def _note(self, basis: Basis) -> None:
        """Keeps the basis with its last known domain, for calls that cannot read the buffer."""
        self._noted, self._key, self._text = basis, basis.terms_text, basis.text

    def _start_buffers(self, device: torch.device) -> None:
        arrays = running_of(self._noted)._asdict() | checkpoints.basis_entries(self._noted)
        for name, array in arrays.items():
            self.register_buffer(name, torch.tensor(array, device=_holder(device)))

    @property
    def basis(self) -> Basis:
        """The `polycore.Basis`, on the domain that the layer has now."""
        noted, ends = self._noted, self.domain
        if torch.compiler.is_compiling() or not checkpoints.is_readable(ends):
            return noted
        values = np.array(ends.tolist())
        if np.array_equal(values, checkpoints.ends_of(noted)):
            return noted
        is_unit = np.array_equal(values, domains.unit(self.n_features))
        return noted.with_domain(None if is_unit else values)

    def __setattr__(self, name: str, value: Any) -> None:
        """Keeps the full precision of state that is assigned, and refuses that of other terms."""
        if name in checkpoints.FLOAT64_NAMES and type(value) is Tensor:
            value = value.double().contiguous()
        elif name.startswith("terms_"):  # `torch.func.functional_call` assigns unknown names too
            checkpoints.check_marks([name], self._built)
        super().__setattr__(name, value)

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
        check_precision(self.domain, self.means, self.stds)
        if group is None:
            batch = batches.measure(x, self.basis)
        else:
            batch = batches.measure_on_all_ranks(x, self.basis, group, self.means.device)
        self._write(Running.of(batch) if reset else self._read().updated(batch))

    def _read(self) -> Running:
        buffers = [getattr(self, name) for name in Running._fields]
        return checkpoints.checked_statistics(buffers, self._built)

    def _write(self, running: Running) -> None:
        # In place, for captured CUDA graphs; in the mode that the buffer was made in.
        for name, array in running._asdict().items():
            buffer = getattr(self, name)
            with torch.inference_mode(buffer.is_inference()), torch.no_grad():
                buffer.copy_(torch.from_numpy(array))

    def _with_statistics_of(self, basis: Basis | Standardizer) -> Self:
        self._write(running_of(basis))
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        state.pop("_needs_float64", None)  # format 1 held it
        basis = state.pop("basis", None)  # formats 1 and 2 held the domain in this alone
        super().__setstate__(state)
        if basis is not None:
            self._built = self._noted = basis
            for name, array in checkpoints.basis_entries(basis).items():
                self.register_buffer(name, torch.tensor(array, device=self.means.device))
        self._note(self._noted)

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
            self._start_buffers(probe.device)
        holder = _holder(probe.device)
        is_shared = probe.is_cpu and torch.func.debug_unwrap(probe).is_shared()
        for name, buffer in self.named_buffers(recurse=False):
            moved = buffer if buffer.device == holder else buffer.to(holder)
            self._buffers[name] = moved.share_memory_() if is_shared else moved
        return self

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
        try:
            checkpoints.prepare(self, self._built, state_dict, prefix, metadata.get("basis"))
        except ValueError as error:
            errors.append(f"{prefix[:-1] or type(self).__name__}: {error}")
            return
        super()._load_from_state_dict(
            state_dict, prefix, metadata, strict, missing, unexpected, errors
        )
        self._note(self.basis)

    def extra_repr(self) -> str:
        return _describe(self._text if torch.compiler.is_compiling() else self.basis.text)


@context.constant_to_the_compiler
def _describe(text: str) -> str:
    """The compiler meets this too, since `vmap` takes the repr of a module."""
    return repr(Basis.from_text(text)).removeprefix("Basis(")[:-1]


def check_precision(domain: Tensor, means: Tensor, stds: Tensor) -> None:
    if not domain.dtype == means.dtype == stds.dtype == torch.float64:
        raise TypeError(
            f"the layer's domain and statistics were cast to {domain.dtype}, {means.dtype} and "
            f"{stds.dtype}, expected torch.float64; under FSDP, leave MixedPrecision's "
            "buffer_dtype as None"
        )


def _holder(device: torch.device) -> torch.device:
    """Apple's GPUs have no float64."""
    return torch.device("cpu") if device.type == "mps" else device
