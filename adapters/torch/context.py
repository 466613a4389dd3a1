"""What torch is doing at the moment. The private names of torch's that tell us are all here.

If a later torch drops one, its stand-in leads to the lowered form, or to an error.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.func import debug_unwrap

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
PLAIN_TYPES = Tensor, torch.nn.Parameter
_functorch = getattr(torch._C, "_functorch", None)


def _always(*_: object) -> bool:
    return True


is_transforming = getattr(torch._C, "_are_functorch_transforms_active", _always)
count_dispatch_modes = getattr(torch._C, "_len_torch_dispatch_stack", _always)
is_legacy_batched = getattr(_functorch, "is_legacy_batchedtensor", _always)
is_wrapped = getattr(_functorch, "is_functorch_wrapped_tensor", _always)
is_zero_tensor = getattr(Tensor, "_is_zerotensor", lambda tensor: False)
_set_forward_mode = getattr(forward_ad, "_set_fwd_grad_enabled", None)
_interpreters = getattr(_functorch, "get_interpreter_stack", None)
_frame_callback = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", lambda: None)
_will_execute = getattr(torch._C, "_will_engine_execute_node", _always)


def is_plain(tensor: object) -> bool:
    """False for a subclass, which includes the stand-ins of torch's tracers."""
    return type(tensor) in PLAIN_TYPES


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it is a plain tensor, or stands in for one while torch traces."""
    return type(tensor) in PLAIN_TYPES or type(tensor).__module__.startswith("torch._subclasses")


def is_constant(tensor: Tensor) -> bool:
    """Whether no derivative is being taken by the tensor, at any level of torch.func."""
    if tensor.requires_grad or not is_ordinary(tensor):
        return False
    if torch.compiler.is_compiling():
        return True
    inner = debug_unwrap(tensor, recurse=False)
    if inner is tensor:
        return not has_tangent(tensor)
    # `vmap` hides an axis. Another wrapper could hide the tangent of an outer `jvp`.
    return (inner.ndim > tensor.ndim or "Jvp" not in _transforms()) and is_constant(inner)


def is_vmapped(tensor: Tensor) -> bool:
    return not torch.compiler.is_compiling() and debug_unwrap(tensor).ndim > tensor.ndim


def count_values(tensor: Tensor) -> int:
    """Its size, with the axes that every `vmap` around it hides."""
    return debug_unwrap(tensor).numel()


def in_forward_mode() -> bool:
    """Whether a tensor may have a tangent. `unpack_dual` is public, but ten times as slow."""
    return getattr(forward_ad, "_current_level", 0) >= 0


def has_tangent(tensor: Tensor) -> bool:
    """Whether it has one in the innermost forward mode."""
    try:
        return in_forward_mode() and forward_ad.unpack_dual(tensor).tangent is not None
    except RuntimeError:  # a legacy batched tensor cannot tell
        return True


def assert_in_graph(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def outside_any_trace() -> AbstractContextManager[object]:
    from torch.utils._python_dispatch import _disable_current_modes

    return _disable_current_modes()


def outside_any_transform() -> AbstractContextManager[object]:
    return torch._C._DisableFuncTorch()


def _transforms() -> set[str]:
    stack = _interpreters and _set_forward_mode and _interpreters()
    return {each.key().name for each in stack} if stack else {"Unknown"}


def has_only_usual_transforms() -> bool:
    """Whether an `autograd.Function` has rules for every torch.func transform around this call."""
    return _transforms() <= {"Vmap", "Grad", "Jvp"}


def forward_mode() -> AbstractContextManager[object]:
    """Turns forward mode on. Only transforms need that, and without the name they are lowered."""
    return _set_forward_mode(True) if _set_forward_mode else nullcontext()


def will_execute(node: torch.autograd.graph.Node) -> bool:
    """Whether this backward pass goes on to a node. `needs_input_grad` covers every pass."""
    try:
        return _will_execute(node)
    except RuntimeError:  # its answer for a leaf that `autograd.grad` was asked for
        return True


def real_tensor(tensor: Any) -> Tensor | None:
    """The tensor itself, or the one that an export replaced with this fake one."""
    if is_plain(tensor):
        return tensor
    try:
        converter = tensor.fake_mode.fake_tensor_converter
        known = converter.meta_converter.describer.lookup_tensor.items()
        return next(real for real, key in known if converter.tensor_memo.get(key) is tensor)
    except (AttributeError, StopIteration):
        return None


def constant_to_the_compiler(
    function: Callable[_Arguments, _Result],
) -> Callable[_Arguments, _Result]:
    """`torch.compiler.assume_constant_result`, without the second it takes to import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_watched_by_dynamo() -> bool:
    """Dynamo traces all that a compiled function leads to, even an eager graph's backward pass."""
    return is_dynamo_compiling() or _frame_callback() is not None


@constant_to_the_compiler
def is_exporting() -> bool:
    """It must really be called: when torch 2.11 compiles the call, the answer is always yes."""
    return torch.compiler.is_exporting()
