"""Least-squares curves through 50 noisy points, and the degree that cross-validation picks."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.model_selection import GridSearchCV

from polycore.adapters.sklearn import PolynomialRegressor

random = np.random.RandomState(0)
x = random.rand(50, 1)
y = 2 * x + 1 + 0.5 * random.randn(50, 1)

search = GridSearchCV(
    PolynomialRegressor(), {"degree": range(1, 26)}, scoring="neg_mean_squared_error"
)
best = search.fit(x, y).best_params_["degree"]
print(f"cross-validation picks degree {best}")

figure, (curves, errors) = plt.subplots(
    1, 2, figsize=(10, 4), width_ratios=(3, 2), layout="constrained"
)
curves.scatter(x, y, color="black", s=12, zorder=3)
line = np.linspace(x.min(), x.max(), 2000)[:, None]
for degree in (1, 5, 10, 25):
    model = PolynomialRegressor(degree).fit(x, y)
    residual = ((model.predict(x) - y) ** 2).sum()
    print(f"degree {degree}: residual sum of squares {residual:.4f}")
    curves.plot(line, model.predict(line), label=f"degree {degree}: RSS {residual:.2f}")
curves.set(ylim=(-0.5, 5), xlabel="x", ylabel="y")
curves.legend(loc="upper left", ncols=2)
errors.semilogy(range(1, 26), -search.cv_results_["mean_test_score"], ".-")
errors.set(xlabel="degree", ylabel="held-out mean squared error", title=f"lowest at degree {best}")
figure.savefig("overfitting.png", dpi=90)
