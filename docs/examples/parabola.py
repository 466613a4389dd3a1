"""Two classes split by y = x². A linear classifier fails; behind the layer it separates them."""

import keras
import matplotlib.pyplot as plt
import numpy as np

from polycore.adapters.keras import PolynomialExpansion

keras.utils.set_random_seed(0)
points = np.random.default_rng(0).uniform((-2, -1), (2, 4), (2000, 2)).astype("float32")
labels = (points[:, 1] > points[:, 0] ** 2).astype("float32")
grid = np.stack(np.meshgrid(np.linspace(-2, 2, 200), np.linspace(-1, 4, 200)), axis=-1)

expansion = PolynomialExpansion(2)
expansion.adapt(points[:1500])
figure, panels = plt.subplots(1, 2, figsize=(9, 4), sharey=True, layout="constrained")
for panel, name, front in zip(
    panels, ["linear", "behind the layer"], [[], [expansion]], strict=True
):
    model = keras.Sequential([*front, keras.layers.Dense(1, "sigmoid")])
    model.compile(keras.optimizers.Adam(0.2), "binary_crossentropy", metrics=["accuracy"])
    model.fit(points[:1500], labels[:1500], batch_size=250, epochs=60, verbose=0)
    accuracy = model.evaluate(points[1500:], labels[1500:], verbose=0)[1]
    print(f"{name}: test accuracy {accuracy:.1%}")

    chance = model.predict(grid.reshape(-1, 2), batch_size=10_000, verbose=0).reshape(200, 200)
    panel.contourf(grid[..., 0], grid[..., 1], chance, [0, 0.5, 1], cmap="coolwarm", alpha=0.3)
    panel.scatter(*points[1500:].T, c=labels[1500:], cmap="coolwarm", s=9)
    panel.set(title=f"{name}: {accuracy:.1%} right", xlabel="x")
panels[0].set_ylabel("y")
figure.savefig("parabola.png", dpi=90)
