"""The PyTorch layers on the CPU. The contests take a device, and serve the GPU too."""

import copy
from functools import partial
from typing import Any

import numpy as np

from benchmarks import rivals
from benchmarks.cases import USUAL, Case, large
from benchmarks.contests import (
    first_gradient,
    first_terms,
    torch_call,
)
from benchmarks.tables import Race
from benchmarks.timing import CHECKED_ROWS, Call, Contest


def torch_layer(case: Case, device: str = "cpu") -> Any:
    from polycore.adapters.torch import PolynomialExpansion

    options = case.options
    return PolynomialExpansion(case.inputs, options.pop("degree", None), device, **options)


def torch_forward(case: Case, device: str = "cpu") -> Contest:
    import torch

    x = case.points()
    tensor, forms = torch.from_numpy(x).to(device), rivals.torch_forms(case, device=device)
    calls: dict[str, Call] = {name: partial(form, tensor) for name, form in forms.items()}
    return Contest(partial(torch_layer(case, device), tensor), calls, first_terms(case, x))


def torch_step(case: Case, is_standardized: bool = False, device: str = "cpu") -> Contest:
    """With standardization on, the rivals still go without."""
    import torch

    layer, x, g = torch_layer(case, device), case.points(), case.random(len(case.terms), 1)
    tensors = torch.from_numpy(x).to(device), torch.from_numpy(g).to(device)
    forms = rivals.torch_forms(case, device=device)
    calls = {name: torch_call(form, *tensors) for name, form in forms.items()}
    if is_standardized:
        layer.update_standardization(x)
    expected = first_gradient(case, x, g[:1] / layer.stds.cpu().numpy())
    return Contest(
        torch_call(layer, *tensors), calls, expected, unchecked=tuple(calls) * is_standardized
    )


def adam_step(case: Case) -> Contest:
    """Dense, tanh, the expansion, dense. A compiled rival has the whole network compiled."""
    import torch

    x = torch.from_numpy(case.points())
    y, nn = x[:, :1] * x[:, -1:], torch.nn
    start = nn.ModuleList([nn.Linear(case.inputs, case.inputs), nn.Linear(len(case.terms), 1)])

    def loss_of(form: Any, dense: Any) -> Any:
        return nn.functional.mse_loss(dense[1](form(dense[0](x).tanh())), y)

    def call(form: Any, loss_of: Any = loss_of) -> Call:
        dense = copy.deepcopy(start)
        optimizer = torch.optim.Adam(dense.parameters())

        def step() -> Any:
            optimizer.zero_grad()
            (loss := loss_of(form, dense)).backward()
            optimizer.step()
            return loss[None]

        return step

    torch.compiler.reset()
    calls: dict[str, Call] = {}
    for name, form in rivals.torch_forms(case, compile=False).items():
        calls[name] = call(form)
        calls[name.replace(" ", ".compile ")] = call(form, torch.compile(loss_of, dynamic=False))
    return Contest(call(torch_layer(case)), calls, np.array([loss_of(form, start).item()]))


def torch_transform(case: Case, transform: str) -> Contest:
    """Per-row derivatives of a network with one hidden layer behind the expansion."""
    import nnbma
    import torch

    forms = rivals.torch_forms(case, compile=False)
    forms["nnbma"] = nnbma.layers.PolynomialExpansion(case.inputs, case.degree)
    head = torch.nn.Sequential(
        torch.nn.Linear(len(case.terms), 16), torch.nn.Tanh(), torch.nn.Linear(16, 4)
    )
    head.requires_grad_(False)

    def call(form: Any) -> Call:
        derivative = getattr(torch.func, transform)(lambda row: head(form(row)))
        return partial(torch.vmap(derivative), torch.from_numpy(case.points()))

    calls = {name: call(form) for name, form in forms.items()}
    return Contest(call(torch_layer(case)), calls, calls["nnbma"]()[:CHECKED_ROWS].numpy())


def torch_linear(case: Case, outputs: int, device: str = "cpu") -> Contest:
    import torch

    from polycore.adapters.torch import PolynomialLinear

    fused, layer = (
        PolynomialLinear(case.inputs, outputs, case.degree, device=device),
        torch_layer(case, device),
    )
    x, g = case.points(), case.random(outputs, 1)
    step = partial(
        torch_call,
        x=torch.from_numpy(x).to(device),
        g=torch.from_numpy(g).to(device),
        parameters=list(fused.parameters()),
    )
    apart = step(lambda x: torch.nn.functional.linear(layer(x), fused.weight, fused.bias))
    expected = first_gradient(case, x, g[:1] @ fused.weight.detach().cpu().numpy())
    return Contest(step(fused), {"our layer + nn.Linear": apart}, expected)


def ensemble_step(case: Case, members: int = 8) -> Contest:
    """Each member has its own domain and statistics."""
    import torch

    from polycore.adapters.torch import PolynomialLinear

    x = torch.from_numpy(case.points())
    layers = [
        PolynomialLinear(case.inputs, 1, case.degree, domain=(-1, 1 + at)) for at in range(members)
    ]
    for layer in layers:
        layer.update_standardization(x)
    state = torch.func.stack_module_state(layers)
    stacked = torch.vmap(lambda own: torch.func.functional_call(layers[0], own, x))

    def step(forward: Call) -> Any:
        (out := forward()).square().sum().backward()
        return out.detach()[..., 0].T

    loop = partial(step, lambda: torch.stack([layer(x) for layer in layers]))
    ours = partial(step, partial(stacked, state))
    return Contest(ours, {"a loop over our layers": loop}, loop()[:CHECKED_ROWS].numpy())


NETWORKS = [Case(16, 4, 3), Case(1000, 10, 2)]

TITLE = "PyTorch"
TABLES = [
    Race(
        "Forward and backward, large",
        torch_step,
        [*USUAL, large(1, 25)],
        8,
        bar="PyTorch forward + backward",
    ),
    Race("The same, standardized", partial(torch_step, is_standardized=True), USUAL[:2], 8),
    Race("Forward and backward, 500 rows", torch_step, [Case(500, 4, 3)], 2),
    Race("A whole Adam step, 4,096 rows", adam_step, [Case(4096, 8, 3)], 1.5),
    Race(
        "A whole Adam step, 30,000 rows",
        adam_step,
        [Case(30_000, 8, 3)],
        2.5,
        bar="PyTorch, a whole Adam step",
    ),
    Race("`vmap(jacrev)` of a network", partial(torch_transform, transform="jacrev"), NETWORKS, 1),
    Race(
        "`vmap(hessian)` of a network", partial(torch_transform, transform="hessian"), NETWORKS, 1
    ),
    Race("`PolynomialLinear`, 1 output", partial(torch_linear, outputs=1), USUAL[:2], 2),
    Race("`PolynomialLinear`, 8 outputs", partial(torch_linear, outputs=8), USUAL[:2], 2),
    Race(
        "`PolynomialLinear`, 256 outputs", partial(torch_linear, outputs=256), USUAL[1:2], 1 / 1.1
    ),
    Race("An ensemble of eight by `vmap`", ensemble_step, [Case(4000, 6, 4)], 1 / 1.5),
]
