"""A van der Waals gas, emulated from values and gradients with and without the layer."""

import time

import matplotlib.pyplot as plt
import torch
from torch import nn
from tqdm import trange

import polycore
from polycore.adapters.torch import FullyConnected, PolynomialExpansion, PolynomialNetwork

STEPS = 1500


def pressure(state: torch.Tensor) -> torch.Tensor:
    """Of a gas in bar, from its temperature in K, molar volume in L, and constants a and b."""
    temperature, volume, a, b = state.unbind(-1)
    return 0.08314 * temperature / (volume - b) - a / volume**2


def with_gradient(model, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The values, and their slopes over each input's whole range."""
    values = model(x := x.detach().requires_grad_())
    return values, torch.autograd.grad(values.sum(), x, create_graph=True)[0] * (high - low)


torch.manual_seed(0)
low, high = torch.tensor([[350, 0.2, 1, 0.02], [600, 0.6, 4, 0.05]])
train, test = (low + (high - low) * torch.rand(n, 4) for n in (2000, 1000))
mean, std = pressure(train).mean(), pressure(train).std()
values, slopes = (each.detach() for each in with_gradient(pressure, train))
true_slopes = with_gradient(pressure, test)[1].detach()


def fit(order: int) -> list[tuple[float, float]]:
    """The seconds spent, and the Jacobian's error by then. At order 1 the layer only scales."""
    torch.manual_seed(0)
    head = FullyConnected([PolynomialExpansion.expanded_features(order, 4), 16, 1], nn.SiLU())
    network = PolynomialNetwork(4, order, head, family="legendre", domain=polycore.domain_of(train))

    def model(x: torch.Tensor) -> torch.Tensor:
        return mean + std * network(x)[:, 0]

    def loss() -> torch.Tensor:
        own_values, own_slopes = with_gradient(model, train)
        return (
            (own_values - values).square().mean() + (own_slopes - slopes).square().mean()
        ) / std**2

    loss().backward()  # the first call compiles the kernels
    optimizer = torch.optim.Adam(network.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    history, start = [], time.perf_counter()
    for step in trange(1, STEPS + 1, desc=f"order {order}"):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        schedule.step()
        if step % 50 == 0:
            error = (with_gradient(model, test)[1] - true_slopes).norm() / true_slopes.norm()
            history.append((time.perf_counter() - start, error.item()))
    return history


runs = {"without the layer": fit(1), "with it, order 5": fit(5)}
figure, axes = plt.subplots(figsize=(6, 3.5), layout="constrained")
print(f"\nThe Jacobian's error on held-out states, after {STEPS} steps")
for name, history in runs.items():
    print(f"  {name:18} {history[-1][1]:.3%} in {history[-1][0]:.1f} s")
    axes.semilogy(*zip(*history, strict=True), label=name)
axes.set(xlabel="seconds of training", ylabel="relative error of the Jacobian")
axes.legend()
figure.savefig("emulator.png", dpi=90)
