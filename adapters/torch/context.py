"""What torch is doing at the moment. Every private name of torch's that we use is here.

If a later torch drops one, its stand-in leads to a slower route and the same results.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _assume_so(*_: Any) -> bool:
    return True


_transforms_are_active = getattr(torch._C, "_are_functorch_transforms_active", _assume_so)
count_dispatch_modes = getattr(torch._C, "_len_torch_dispatch_stack", _assume_so)
is_legacy_batched = getattr(
    getattr(torch._C, "_functorch", None), "is_legacy_batchedtensor", _assume_so
)
current_stream = getattr(
    torch._C,
    "_cuda_getCurrentRawStream",
    lambda device: torch.cuda.current_stream(device).cuda_stream,
)


def is_transforming() -> bool:
    """Under torch.func or forward AD, where a foreign kernel would lose derivatives silently."""
    return _transforms_are_active() or getattr(forward_ad, "_current_level", 0) >= 0


def count_writes(tensor: torch.Tensor) -> object:
    """Unequal before and after a write in place. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else getattr(tensor, "_version", object())


def constant_to_the_compiler(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the second it takes to import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_to_the_compiler
def is_exporting() -> bool:
    """Called for real: when torch 2.11 compiles this call itself, the answer is always yes."""
    return torch.compiler.is_exporting()
