"""What torch is doing at the moment. The private names of torch's that tell us are all here.

If a later torch drops one, its stand-in leads to a slower route, or to an error.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
PLAIN_TYPES = Tensor, torch.nn.Parameter
_functorch = getattr(torch._C, "_functorch", None)


def _always(*_: object) -> bool:
    return True


is_transforming = getattr(torch._C, "_are_functorch_transforms_active", _always)
count_dispatch_modes = getattr(torch._C, "_len_torch_dispatch_stack", _always)
is_legacy_batched = getattr(_functorch, "is_legacy_batchedtensor", _always)
is_zero_tensor = getattr(Tensor, "_is_zerotensor", lambda tensor: False)
_set_forward_mode = getattr(forward_ad, "_set_fwd_grad_enabled", None)
_interpreters = getattr(_functorch, "get_interpreter_stack", None)
_frame_callback = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", lambda: None)
_will_execute = getattr(torch._C, "_will_engine_execute_node", _always)


def is_plain(tensor: object) -> bool:
    """False for a subclass, which includes the stand-ins of torch's tracers."""
    return type(tensor) in PLAIN_TYPES


def in_forward_mode() -> bool:
    """`unpack_dual` goes by this name too, but takes ten times as long."""
    return getattr(forward_ad, "_current_level", 0) >= 0


def has_tangent(tensor: Tensor) -> bool:
    """In the innermost forward mode."""
    try:
        return in_forward_mode() and forward_ad.unpack_dual(tensor).tangent is not None
    except RuntimeError:  # a legacy batched tensor cannot tell
        return True


def assert_in_graph(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def outside_any_trace() -> AbstractContextManager[object]:
    from torch.utils._python_dispatch import _disable_current_modes

    return _disable_current_modes()


def transforms() -> set[str]:
    """The kinds of torch.func transform around this call, such as "Vmap", "Grad" and "Jvp"."""
    stack = _interpreters and _set_forward_mode and _interpreters()
    return {each.key().name for each in stack} if stack else {"Unknown"}


def forward_mode() -> AbstractContextManager[object]:
    """Only transforms need it, and without the name they take the lowered form."""
    return _set_forward_mode(True) if _set_forward_mode else nullcontext()


def will_execute(node: torch.autograd.graph.Node) -> bool:
    """Whether this backward pass goes on to a node. `needs_input_grad` covers every pass."""
    try:
        return _will_execute(node)
    except RuntimeError:  # its answer for a leaf that `autograd.grad` was asked for
        return True


def real_tensor(tensor: Any) -> Tensor | None:
    """The tensor itself, or that which an export put this fake one in the place of."""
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
    """It traces whatever a compiled function leads to, even the backward pass of an eager graph."""
    return is_dynamo_compiling() or _frame_callback() is not None


@constant_to_the_compiler
def is_exporting() -> bool:
    """Called for real: when torch 2.11 compiles this call itself, the answer is always yes."""
    return torch.compiler.is_exporting()
