"""Categorical feature crosses: one-hot columns times each other, kept sparse."""

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from polycore.adapters.sklearn import PolynomialFeatures

# Each city prefers its own drink, so neither column says anything alone.
city, drink = np.random.default_rng(0).integers(3, size=(2, 3000))
orders = pd.DataFrame(
    {
        "city": np.take(["Lima", "Oslo", "Pune"], city),
        "drink": np.take(["mate", "coffee", "chai"], drink),
    }
)
liked = city == drink

crosses = PolynomialFeatures(2, interaction_only=True, include_bias=False)
for name, steps in {"one-hot": [], "with crosses": [crosses]}.items():
    model = make_pipeline(OneHotEncoder(), *steps, LogisticRegression()).fit(
        orders[:2000], liked[:2000]
    )
    print(f"{name}: test accuracy {model.score(orders[2000:], liked[2000:]):.1%}")

strongest = np.argsort(model[-1].coef_[0])[-3:]
print("strongest terms:", ", ".join(sorted(model[:-1].get_feature_names_out()[strongest])))
