"""A basis as a string, which can pass through torch's operators and compiler as a constant."""

from dataclasses import dataclass
from functools import cache

from polycore.adapters.torch.context import constant_to_the_compiler
from polycore.basis import Basis
from polycore.derivatives import Operand
from polycore.kernels.interface import Statistics
from polycore.terms.plan import Plan


@dataclass(slots=True)
class Signature:
    """All of a call but its tensors. Not a tuple, which torch.func would take apart every time."""

    key: str
    by: Operand
    orders: tuple[int, ...]
    recalled: Statistics | None = None  # these belong to no transform, so need not pass as tensors


@constant_to_the_compiler
def key_of(basis: Basis) -> str:
    return basis.text


# Never evicted: a captured CUDA graph keeps pointing at the plan's tables.
@cache
def plan_of(key: str) -> Plan:
    return Basis.from_text(key).plan


@constant_to_the_compiler
def sizes_of(key: str) -> tuple[int, int]:
    """The numbers of inputs and of terms."""
    plan = plan_of(key)
    return plan.n_features, plan.n_terms


@constant_to_the_compiler
def describe(key: str) -> str:
    """The compiler meets this too: `vmap` takes the repr of a module."""
    return repr(Basis.from_text(key)).removeprefix("Basis(")[:-1]
