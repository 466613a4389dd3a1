"""A basis as a string, which can pass through torch's operators and compiler as a constant."""

import json
from functools import cache

from polycore.adapters.torch.context import constant_to_the_compiler
from polycore.basis import Basis
from polycore.terms.plan import Plan


def key_of(basis: Basis) -> str:
    return json.dumps(basis.arguments())


# Never evicted: a captured CUDA graph keeps pointing at the plan's tables.
@cache
def plan_of(key: str) -> Plan:
    return Basis(**json.loads(key)).plan


@constant_to_the_compiler
def count_features(key: str) -> int:
    return plan_of(key).n_features


@constant_to_the_compiler
def describe(key: str) -> str:
    """The compiler meets this too: `vmap` takes the repr of a module."""
    arguments = Basis(**json.loads(key)).arguments()
    return ", ".join(f"{name}={value!r}" for name, value in arguments.items())
