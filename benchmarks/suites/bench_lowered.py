"""The lowered form beside the plain forms, each in the same mode."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

from benchmarks import rivals
from benchmarks.cases import Case
from benchmarks.contests import basis_of
from benchmarks.suites import bench_derivatives, bench_jax
from benchmarks.suites.bench_torch import torch_layer
from benchmarks.tables import Figures, Race
from benchmarks.timing import CHECKED_ROWS, Call, Contest

Mode = Callable[[rivals.Form, Any, Any], Call]  # of a form, x and a cotangent


def forward(form: rivals.Form, x: Any, g: Any) -> Call:
    return partial(form, x.detach())


def step(form: rivals.Form, x: Any, g: Any) -> Call:
    import torch

    return lambda: torch.autograd.grad(form(x), x, g)[0]


def second_order_step(form: rivals.Form, x: Any, g: Any) -> Call:
    import torch

    def call() -> Any:
        [gradient] = torch.autograd.grad(form(x), x, g, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)[0]

    return call


def hessians(form: rivals.Form, x: Any, g: Any) -> Call:
    import torch

    return partial(torch.vmap(torch.func.hessian(lambda row, g: form(row) @ g)), x.detach(), g)


def compiled_step(form: rivals.Form, x: Any, g: Any) -> Call:
    import torch

    return step(torch.compile(form, dynamic=False), x, g)


def in_torch(case: Case, mode: Mode) -> Contest:
    import torch

    from polycore.adapters.torch import expand

    torch.compiler.reset()
    basis, x = basis_of(case), torch.from_numpy(case.points()).requires_grad_()
    g = torch.from_numpy(case.random(len(case.terms), 1))
    ours = mode(lambda x: expand(x, basis, lowered=True), x, g)
    calls = {
        name: mode(form, x, g) for name, form in rivals.torch_forms(case, compile=False).items()
    }
    return Contest(ours, calls, next(iter(calls.values()))()[:CHECKED_ROWS].numpy())


def with_unseen_statistics(case: Case, is_compiled: bool) -> Contest:
    """A standardizing layer in a graph, beside its own lowered form in float32."""
    import torch
    from torch.fx.experimental.proxy_tensor import make_fx

    from polycore.adapters.torch import lowering

    layer, x = torch_layer(case), torch.from_numpy(case.points()).requires_grad_()
    g = torch.from_numpy(case.random(len(case.terms), 1))
    layer.update_standardization(x)

    def recorded() -> Call:
        graph = make_fx(torch.vmap(layer))(x.detach())
        return step(torch.compile(graph, dynamic=False) if is_compiled else graph, x, g)

    with mock.patch.object(lowering, "_arithmetic", return_value=lowering._FLOAT32):
        single = recorded()
    return Contest(recorded(), {"itself in float32": single}, single()[:CHECKED_ROWS].numpy())


def memory_rows() -> Iterator[tuple[str, float, float]]:
    for case in LARGE:
        contest = in_torch(case, step)
        theirs = min(map(bench_derivatives.peak_megabytes, contest.rivals.values()))
        yield str(case), bench_derivatives.peak_megabytes(contest.ours), theirs


_STACK = (("family", "chebyshev"), ("max_interaction", 1))
LARGE = [
    Case(20_000, 3, 8),
    Case(8000, 10, 3),
    Case(3000, 40, 2),
    Case(20_000, 5, 4, extra=(("family", "legendre"),)),
    Case(20_000, 32, 4, extra=_STACK),
]
TINY = [case._replace(rows=16) for case in (Case(0, 4, 3), *LARGE)]

TITLE = "The lowered form"
TABLES = [
    Race("Eager torch, forward", partial(in_torch, mode=forward), LARGE, 1),
    Race("Eager torch, forward and backward", partial(in_torch, mode=step), LARGE, 1),
    Race("Eager torch, second order", partial(in_torch, mode=second_order_step), LARGE, 1),
    Race("`vmap(hessian)` in torch, 16 rows", partial(in_torch, mode=hessians), TINY, 1),
    Race(
        "`torch.compile`, forward and backward",
        partial(in_torch, mode=compiled_step),
        LARGE[1::2],
        1,
    ),
    Race(
        "`jax.jit`, forward and backward",
        partial(bench_jax.step, lowered=True),
        LARGE[1:],
        1,
        note="For plain powers of many rows the lowered form is the levels form, and compiles to "
        "the same program; the ratios there show how much timings vary.",
    ),
    Race(
        "A torch trace, in float64", partial(with_unseen_statistics, is_compiled=False), LARGE[:2]
    ),
    Race(
        "The same, compiled",
        partial(with_unseen_statistics, is_compiled=True),
        LARGE[1:2],
        note="A torch graph cannot know its later statistics, so it computes in float64. The last "
        "two rows show what that costs a forward and backward pass.",
    ),
    Figures(
        "Peak memory of the lowered form in eager torch, forward and backward, in MB",
        {"Case": "", "polycore": "{:.3g}", "Leanest rival": "{:.3g}"},
        memory_rows,
    ),
]
