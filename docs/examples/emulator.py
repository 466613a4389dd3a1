"""An emulator of a van der Waals gas, and its Jacobian against the true one."""

import matplotlib.pyplot as plt
import torch
from torch import nn

from polycore.adapters.torch import FullyConnected, PolynomialNetwork


def gas(state: torch.Tensor) -> torch.Tensor:
    """Reduced (temperature, volume) -> (pressure, entropy)."""
    temperature, volume = state.unbind(-1)
    pressure = 8 * temperature / (3 * volume - 1) - 3 / volume**2
    return torch.stack([pressure, (3 * volume - 1).log() + 1.5 * temperature.log()], -1)


torch.manual_seed(0)
train, test = (
    torch.rand(n, 2, dtype=torch.float64) * torch.tensor([1, 2]) + 1 for n in (1000, 200)
)
network = PolynomialNetwork(2, 3, FullyConnected([9, 16, 2], nn.Tanh())).double()
network.update_standardization(train)
optimizer = torch.optim.LBFGS(network.parameters(), max_iter=1500, line_search_fn="strong_wolfe")


def loss() -> torch.Tensor:
    optimizer.zero_grad()
    error = 1000 * nn.functional.mse_loss(network(train), gas(train))
    error.backward()
    return error


optimizer.step(loss)
true, learned = (torch.vmap(torch.func.jacrev(f))(test).detach() for f in (gas, network))
print(f"relative error of the Jacobian: {(learned - true).norm() / true.norm():.2%}")

figure, panels = plt.subplots(1, 4, figsize=(11, 3), layout="constrained")
titles = ["∂p/∂T", "∂p/∂V", "∂s/∂T", "∂s/∂V"]
for panel, title, x, y in zip(panels, titles, true.flatten(1).T, learned.flatten(1).T, strict=True):
    panel.axline((x.mean(), x.mean()), slope=1, color="gray", linewidth=1)
    panel.scatter(x, y, s=8)
    panel.set(title=title, xlabel="true")
panels[0].set_ylabel("emulated")
figure.savefig("emulator.png", dpi=90)
