"""A polynomial network on scikit-learn's diabetes data, beside the same network without it."""

import torch
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split
from torch import nn
from tqdm import trange

from polycore.adapters.torch import FullyConnected, PolynomialExpansion, PolynomialNetwork

data = load_diabetes(scaled=False)
parts = train_test_split(data.data, data.target[:, None], random_state=0)
x_train, x_test, y_train, y_test = (torch.tensor(part, dtype=torch.float32) for part in parts)
y_mean, y_std = y_train.mean(), y_train.std()


def train(order: int) -> nn.Module:
    """At order 1 the expansion only standardizes the inputs."""
    torch.manual_seed(0)
    width = PolynomialExpansion.expanded_features(order, 10)
    network = PolynomialNetwork(10, order, FullyConnected([width, 16, 1], nn.ELU()))
    network.update_standardization(x_train)
    optimizer = torch.optim.Adam(network.parameters(), 0.01, weight_decay=0.05)
    for _ in trange(500, desc=f"order {order}"):
        optimizer.zero_grad()
        nn.functional.mse_loss(network(x_train), (y_train - y_mean) / y_std).backward()
        optimizer.step()
    return network.eval()


networks = {"without the expansion": train(1), "with it, order 2": train(2)}
guess = (y_test - y_mean).square().mean().sqrt()
print(f"\nTest error (RMS); always guessing the mean gives {guess:.1f}")
for name, network in networks.items():
    error = network(x_test) * y_std + y_mean - y_test
    print(f"  {name:22} {error.square().mean().sqrt():.1f}")

x_test.requires_grad_()
(gradient,) = torch.autograd.grad((networks["with it, order 2"](x_test) * y_std).sum(), x_test)
print("\nMean gradient of the prediction, per unit of each input")
for name, slope in zip(data.feature_names, gradient.mean(dim=0), strict=True):
    print(f"  {name:4} {slope:8.2f}")
