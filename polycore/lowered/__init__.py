"""The lowered form: the plan written with a framework's own operations.

It serves wherever a foreign kernel cannot, or would not pay: export, XLA, other devices and small
work. The framework differentiates it like any other code.
"""

from polycore.lowered.calls import compute, expand
from polycore.lowered.primitives import Primitives

__all__ = ["Primitives", "compute", "expand"]
