"""A polynomial Kolmogorov-Arnold network: each edge learns its own function of one value."""

import torch
from torch import nn

import polycore
from polycore.adapters.torch import PolynomialLinear


def kan_layer(inputs, outputs):
    """A sum of one polynomial for each input, which tanh keeps within [-1, 1]."""
    family = polycore.Jacobi(1, 1)
    sums = PolynomialLinear(inputs, outputs, degree=5, max_interaction=1, family=family)
    return nn.Sequential(nn.Tanh(), sums)


torch.manual_seed(0)
x = 2 * torch.rand(2000, 2) - 1
y = torch.exp(torch.sin(torch.pi * x[:, :1]) + x[:, 1:] ** 2)

networks = {
    "KAN": nn.Sequential(kan_layer(2, 5), kan_layer(5, 1)),
    "MLP": nn.Sequential(nn.Linear(2, 20), nn.Tanh(), nn.Linear(20, 1)),
}
for name, network in networks.items():
    optimizer = torch.optim.Adam(network.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps := 2000)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.mse_loss(network(x[:1000]), y[:1000]).backward()
        optimizer.step()
        schedule.step()
    error = nn.functional.mse_loss(network(x[1000:]), y[1000:]).sqrt()
    size = sum(each.numel() for each in network.parameters())
    print(f"{size} parameters in the {name}: test error {error:.4f}")
