"""The layer as Keras's own behave, on whichever backend KERAS_BACKEND names."""

import json

import keras
import numpy as np
import pytest
from keras import layers, ops

from polycore.adapters.keras import PolynomialExpansion
from tests import oracle
from tests.oracle import assert_close
from tests.strategies import sample

X = sample((64, 3), np.float32)


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.expansion, self.head = PolynomialExpansion(2), layers.Dense(1)

    def call(self, x):
        return self.head(self.expansion(x))


def functional():
    x = keras.Input((3,))
    return keras.Model(x, layers.Dense(1)(PolynomialExpansion(2)(x)))


@pytest.mark.parametrize(
    "make",
    [lambda: keras.Sequential([PolynomialExpansion(2), layers.Dense(1)]), functional, Subclassed],
)
def test_models_train(make):
    model = make()
    model.compile(keras.optimizers.SGD(0.3), "mse")
    assert (
        model.fit(X, X[:, 0] * X[:, 1], batch_size=24, epochs=40, verbose=0).history["loss"][-1]
        < 1e-4
    )
    lines = []
    model.summary(print_fn=lambda line, **_: lines.append(line))
    assert "PolynomialExpansion" in "".join(lines)


def test_every_backend_follows_the_same_gradient_descent():
    scale, head = np.eye(3) + 0.1, sample((9, 1)) / 4
    means, stds = oracle.statistics(X, degree=2)
    model = keras.Sequential(
        [
            keras.Input((3,)),
            layers.Dense(3, use_bias=False),
            PolynomialExpansion(2),
            layers.Dense(1, use_bias=False),
        ]
    )
    model.layers[1].adapt(X)
    model.layers[0].set_weights([scale])
    model.layers[2].set_weights([head])
    model.compile(keras.optimizers.SGD(0.02), "mse")
    losses = []
    for _ in range(5):
        terms = (oracle.expand(X @ scale, degree=2) - means) / stds
        error = terms @ head - X[:, :1]
        losses.append((error**2).mean())
        owed = 0.02 * 2 * error / len(X)
        scale = scale - X.T @ oracle.vjp(X @ scale, owed @ head.T / stds, degree=2)
        head = head - terms.T @ owed
    assert_close(
        model.fit(X, X[:, :1], batch_size=64, epochs=5, verbose=0).history["loss"], losses, "f"
    )


def test_masks_pass_through_sequences_of_unknown_length():
    x = keras.Input((None, 3))
    model = keras.Model(
        x, layers.GlobalAveragePooling1D()(PolynomialExpansion(2)(layers.Masking(9.0)(x)))
    )
    padded = np.concatenate([X[None, :5], np.full((1, 2, 3), 9, np.float32)], axis=1)
    assert_close(
        model.predict(padded, verbose=0)[0], oracle.expand(X[:5], degree=2).mean(axis=0), "f"
    )


@pytest.mark.parametrize(("policy", "value"), [("mixed_float16", 300), ("mixed_bfloat16", 257)])
def test_mixed_precision_keeps_float32(policy, value):
    model = keras.Sequential([keras.Input((1,)), PolynomialExpansion(2, dtype=policy)])
    assert model.outputs[0].dtype == "float32"
    assert model.predict(np.float32([[value]]), verbose=0).tolist() == [[value, value**2]]
    model = keras.Sequential(
        [
            layers.Dense(3, dtype=policy),
            PolynomialExpansion(2, dtype=policy),
            layers.Dense(1, dtype=policy),
        ]
    )
    model.compile(keras.optimizers.SGD(0.01), "mse")
    losses = model.fit(X, X[:, 0], epochs=10, verbose=0).history["loss"]
    assert losses[-1] < losses[0]


def test_config_and_saving(tmp_path):
    options = {
        "terms": [(0,), (2, 1, 1)],
        "family": "legendre",
        "domain": (np.float32([-2, -3, -4]), 2),
    }
    layer = PolynomialExpansion(include_bias=np.True_, **options)
    layer.adapt(X[:10])
    assert not layer.trainable_weights
    config = json.loads(json.dumps(layer.get_config()))
    assert PolynomialExpansion.from_config(config).get_config() == config
    keras.Sequential([keras.Input((3,)), layer]).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras").layers[0]
    loaded.adapt(iter([X[10:30], ops.convert_to_tensor(X[30:])]), reset=False)
    means, stds = oracle.statistics(X, include_bias=True, **options)
    expected = (oracle.expand(X, include_bias=True, **options) - means) / stds
    assert_close(ops.convert_to_numpy(loaded(X)), expected, "f")


def test_adapting_after_predicting_takes_effect():
    model = keras.Sequential([keras.Input((3,)), PolynomialExpansion(2)])
    model.predict(X, verbose=0)
    model.layers[0].adapt(X)
    assert_close(model.predict(X, verbose=0).std(axis=0), np.ones(9), "f")


def test_masked_entries_are_refused():
    with pytest.raises(ValueError, match="masked"):
        PolynomialExpansion(2)(np.ma.masked_equal([[1.0, 2.0]], 2))


def test_a_bad_first_batch_leaves_the_layer_unbuilt():
    layer = PolynomialExpansion(2)
    for data, message in [(X * np.nan, "NaN"), (iter([]), "no batches")]:
        with pytest.raises(ValueError, match=message):
            layer.adapt(data)
    assert not layer.built


def test_timestamps_are_standardized_or_refused():
    layer, x = PolynomialExpansion(2), np.float32([[1e7], [1e7 + 1], [1e7 + 2]])
    if keras.backend.backend() == "jax":  # which has no float64 by default
        with pytest.raises(ValueError, match="65,536 of its deviations"):
            layer.adapt(x)
        assert not layer.built
        x -= 1e7
    layer.adapt(x)
    means, stds = oracle.statistics(x, degree=2)
    assert_close(ops.convert_to_numpy(layer(x)), (oracle.expand(x, degree=2) - means) / stds, "f")


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_weights_that_are_set_get_their_precision(dtype):
    # JAX has no float64 by default.
    start = 0 if keras.backend.backend() == "jax" else 1_700_000_000 if dtype == "int32" else 1e6
    x = np.array([[start], [start + 2]], dtype)
    source, model = (
        keras.Sequential([keras.Input((1,), dtype=dtype), PolynomialExpansion(2)]) for _ in "ab"
    )
    source.layers[0].adapt(x)
    model.set_weights(source.get_weights())
    for out in (model.predict(x, verbose=0), ops.convert_to_numpy(model(x))):
        assert out.dtype == np.float32
        assert_close(out, [[-1, -1], [1, 1]], "f")
