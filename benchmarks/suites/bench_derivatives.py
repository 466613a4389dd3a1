"""Derivatives by the inputs through the PyTorch layers, as users write them."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from benchmarks import rivals
from benchmarks.cases import Case
from benchmarks.suites.bench_torch import torch_layer
from benchmarks.tables import Figures, Race
from benchmarks.timing import CHECKED_ROWS, Call, Contest

Model = Callable[[Any], Any]


def plain_forms(case: Case, device: str = "cpu") -> dict[str, Model]:
    return rivals.torch_forms(case, False, device)


def _contest(ours: Call, calls: dict[str, Call]) -> Contest:
    return Contest(ours, calls, next(iter(calls.values()))()[:CHECKED_ROWS].numpy(force=True))


def _linear(case: Case, outputs: int, device: str = "cpu") -> tuple[Any, dict[str, Model]]:
    """Our layer, and each plain form under the same weights."""
    import torch

    from polycore.adapters.torch import PolynomialLinear

    torch.manual_seed(0)
    options = case.options
    layer = PolynomialLinear(case.inputs, outputs, options.pop("degree"), device=device, **options)
    return layer, {
        name: lambda x, form=form: torch.nn.functional.linear(form(x), layer.weight, layer.bias)
        for name, form in plain_forms(case, device).items()
    }


def _transformed(
    case: Case,
    transform: Callable[[Model], Model],
    ours: Any,
    plain: dict[str, Model],
    pick: Model = lambda result: result,
) -> Contest:
    """Large cases also meet each rival compiled, if it compiles. `pick` gives what is checked."""
    import torch

    x, calls = torch.from_numpy(case.points()).to(ours.means.device), {}
    for name, model in plain.items():
        calls[name] = partial(transform(model), x)
        if case.rows > 1000:
            torch.compiler.reset()
            compiled = partial(torch.compile(transform(model), dynamic=False), x)
            # A failure leaves torch.func broken on its thread.
            with ThreadPoolExecutor(1) as throwaway:
                if not throwaway.submit(compiled).exception():
                    calls[name.replace(" ", ".compile ")] = compiled

    def picked(call: Call) -> Call:
        return lambda: pick(call())

    own = picked(partial(transform(ours), x))
    return _contest(own, {name: picked(call) for name, call in calls.items()})


def jvp(case: Case) -> Contest:
    import torch

    v = torch.from_numpy(case.random(case.inputs, 1))

    def transform(model: Model) -> Model:
        return lambda x: torch.func.jvp(model, (x,), (v,))

    return _transformed(case, transform, torch_layer(case), plain_forms(case), itemgetter(1))


def per_row(case: Case, name: str, outputs: int = 1, device: str = "cpu") -> Contest:
    import torch

    layer, plain = _linear(case, outputs, device)
    layer.requires_grad_(False)
    return _transformed(case, lambda f: torch.vmap(getattr(torch.func, name)(f)), layer, plain)


def _gradient(values: Any, x: Any) -> Any:
    import torch

    return torch.autograd.grad(values.sum(), x, create_graph=True)[0]


def gradient_loss(model: Model, x: Any) -> Any:
    out = model(x)
    return out.square().mean() + sum(_gradient(u, x).square().mean() for u in out.unbind(-1))


def laplacian_loss(model: Model, x: Any) -> Any:
    loss = 0
    for u in model(x).unbind(-1):
        slopes = _gradient(u, x)
        laplacian = sum(_gradient(slopes[:, j], x)[:, j] for j in range(x.shape[1]))
        loss = loss + (laplacian - 1).square().mean()
    return loss


def _step(case: Case, loss: Callable[[Model, Any], Any], model: Model, parameters: Any) -> Call:
    import torch

    x = torch.from_numpy(case.points()).to(parameters[0].device).requires_grad_()
    return lambda: torch.autograd.grad(loss(model, x), parameters, allow_unused=True)[0]


def linear_step(
    case: Case, loss: Any, outputs: int = 1, is_method: bool = False, device: str = "cpu"
) -> Contest:
    layer, plain = _linear(case, outputs, device)
    step = partial(_step, case, parameters=list(layer.parameters()))

    def by_method(layer: Any, x: Any) -> Any:
        return (layer.laplacian(x.detach()) - 1).square().mean(0).sum()

    ours = step(by_method if is_method else loss, layer)
    return _contest(ours, {name: step(loss, model) for name, model in plain.items()})


def network_step(case: Case, loss: Any = gradient_loss) -> Contest:
    """The layer, then 16 hidden units."""
    import torch

    nn = torch.nn
    head = nn.Sequential(nn.Linear(len(case.terms), 16), nn.Tanh(), nn.Linear(16, 1))

    def step(form: Model) -> Call:
        return _step(case, loss, lambda x: head(form(x)), list(head.parameters()))

    return _contest(
        step(torch_layer(case)), {n: step(form) for n, form in plain_forms(case).items()}
    )


def stack_step(case: Case, loss: Any, is_fused: bool = False) -> Contest:
    """Two inputs, and two hidden layers of Chebyshev polynomials in each unit.

    The wide step is the layer and `nn.Linear`, or if fused a `PolynomialLinear`.
    """
    import torch

    layer, plain = _linear(case, case.inputs)
    last, plain_last = _linear(case, 1)
    first = torch.nn.Linear(2, case.inputs)
    parameters = [*first.parameters(), *layer.parameters(), *last.parameters()]

    def step(hidden: Model, output: Model) -> Call:
        def model(x: Any) -> Any:
            return output(hidden(first(x).tanh()).tanh())

        return _step(case._replace(inputs=2), loss, model, parameters)

    terms = torch_layer(case)

    def apart(x: Any) -> Any:
        return torch.nn.functional.linear(terms(x), layer.weight, layer.bias)

    ours = step(layer if is_fused else apart, last)
    return _contest(ours, {name: step(plain[name], plain_last[name]) for name in plain})


def peak_megabytes(call: Call) -> float:
    """Of torch's allocations and NumPy's. Adding the two peaks can only overstate ours."""
    import tracemalloc

    import torch

    from polycore.arrays import memory

    call()
    memory.release()
    tracemalloc.start()
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
        in_numpy = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return (np.cumsum(changes).max() + in_numpy) / 1e6


def memory_rows() -> Iterator[tuple[str, float, float, bool]]:
    for title, contest, most in [
        (f"Gradient loss {LARGE[1]}", linear_step(LARGE[1], gradient_loss), 1 / 5),
        (f"Laplacian loss {LARGE[0]}", linear_step(LARGE[0], laplacian_loss), 1 / 5),
        (f"Chebyshev stack, gradient loss {STACKS[0]}", stack_step(STACKS[0], gradient_loss), 1),
    ]:
        ours, theirs = (
            peak_megabytes(contest.ours),
            min(map(peak_megabytes, contest.rivals.values())),
        )
        yield title, ours, theirs, ours <= most * theirs


def _stack(rows: int, width: int) -> Case:
    return Case(rows, width, 4, extra=(("family", "chebyshev"), ("max_interaction", 1)))


LARGE = [Case(20_000, 3, 8), Case(20_000, 10, 3), Case(20_000, 1, 12), Case(20_000, 16, 2)]
FEW, TINY = [Case(300, 3, 5), Case(300, 8, 3)], [Case(16, 4, 3)]
STACKS = [_stack(20_000, 32), _stack(20_000, 256)]
_with_gradient = partial(linear_step, loss=gradient_loss)
_with_laplacian = partial(linear_step, loss=laplacian_loss)

TITLE = "Derivatives in PyTorch"
TABLES = [
    Race("`jvp` of the layer", jvp, LARGE[:2], 5),
    Race("`PolynomialLinear`, gradient in the loss", _with_gradient, LARGE, 6),
    Race("The same, 4 outputs", partial(_with_gradient, outputs=4), LARGE[:2], 6),
    Race(
        "`PolynomialLinear`, Laplacian in the loss",
        _with_laplacian,
        LARGE,
        6,
        bar="PyTorch, Laplacian in the loss",
    ),
    Race("The same with `.laplacian`", partial(_with_laplacian, is_method=True), LARGE, 30),
    Race("Gradient in the loss, 300 rows", _with_gradient, FEW, 2),
    Race("Laplacian in the loss, 300 rows", _with_laplacian, FEW, 2),
    *(
        Race(f"`vmap({name})` of `PolynomialLinear`", partial(per_row, name=name), LARGE[:2], 8)
        for name in ("jacrev", "jacfwd", "hessian")
    ),
    Race("The layer before 16 units, gradient in the loss", network_step, LARGE[:2], 2.5),
    Race(
        "Chebyshev stack, gradient in the loss",
        partial(stack_step, loss=gradient_loss),
        [*STACKS, _stack(2000, 256)],
        1.5,
    ),
    Race(
        "The same, of `PolynomialLinear`",
        partial(stack_step, loss=gradient_loss, is_fused=True),
        STACKS,
        1.5,
    ),
    Race(
        "Chebyshev stack, Laplacian in the loss",
        partial(stack_step, loss=laplacian_loss),
        STACKS,
        1.5,
    ),
    Race("16 rows: `jvp`", jvp, TINY, 1),
    Race("16 rows: gradient in the loss", _with_gradient, TINY, 1),
    Race("16 rows: Laplacian in the loss", _with_laplacian, TINY, 1),
    Race("16 rows: `vmap(jacrev)`", partial(per_row, name="jacrev"), TINY, 1),
    Race("16 rows: `vmap(hessian)`", partial(per_row, name="hessian"), TINY, 1),
    Figures(
        "Peak memory of a step, in MB",
        {"Case": "", "polycore": "{:.3g}", "Leanest rival": "{:.3g}", "Target": ""},
        memory_rows,
        note="The target is a fifth of the rival's, and for the stack less than the rival's.",
    ),
]
