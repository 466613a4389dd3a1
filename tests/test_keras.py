"""The layer as Keras's own behave, on whichever backend KERAS_BACKEND names."""

import json
import zipfile

import h5py
import keras
import numpy as np
import polars as pl
import pytest
from keras import layers, ops

import polycore
from polycore.adapters.keras import PolynomialExpansion, backends
from polycore.arrays.spaces import HOST
from tests import oracle
from tests.oracle import assert_close
from tests.strategies import sample

X = sample((64, 3), np.float32)
BACKEND = keras.backend.backend()
HAS_FLOAT64 = BACKEND != "jax"  # by default
HUGE = np.float32([[1e5], [1e7], [1e9]])
SECONDS = 1.7e9 + np.arange(600.0)[:, None]


def model_of(layer, dtype=None, d=1):
    return keras.Sequential([keras.Input((d,), dtype=dtype), layer])


def standardized(x, **options):
    means, stds = oracle.statistics(x, **options)
    return (oracle.expand(x, **options) - means) / stds


def weights_for(x, degree):
    means, stds = oracle.statistics(x, degree=degree)
    return [np.array(float(len(x))), means, stds, stds]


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
        cotangent = 0.02 * 2 * error / len(X)
        scale = scale - X.T @ oracle.vjp(X @ scale, cotangent @ head.T / stds, degree=2)
        head = head - terms.T @ cotangent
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


def test_a_frame_with_dates_is_read_in_days():
    days = np.arange(100, 104)
    frame = pl.DataFrame({"when": days.astype("M8[D]").astype("M8[ms]"), "size": days / 4})
    layer, x = PolynomialExpansion(2), np.column_stack([days, days / 4])
    layer.adapt(frame)
    np.testing.assert_allclose(ops.convert_to_numpy(layer(frame)), standardized(x, degree=2), 1e-4)


def test_a_bad_first_batch_leaves_the_layer_unbuilt():
    layer = PolynomialExpansion(2)
    for data, message in [(X * np.nan, "NaN"), (iter([]), "no batches")]:
        with pytest.raises(ValueError, match=message):
            layer.adapt(data)
    assert not layer.built


def test_timestamps_are_standardized_or_refused():
    layer, x = PolynomialExpansion(2), np.float32([[1e7], [1e7 + 1], [1e7 + 2]])
    if not HAS_FLOAT64:
        with pytest.raises(ValueError, match="float32 cannot standardize"):
            layer.adapt(x)
        assert not layer.built
        x -= 1e7
    layer.adapt(x)
    means, stds = oracle.statistics(x, degree=2)
    assert_close(ops.convert_to_numpy(layer(x)), (oracle.expand(x, degree=2) - means) / stds, "f")


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_weights_that_are_set_get_their_precision(dtype):
    start = 0 if not HAS_FLOAT64 else 1_700_000_000 if dtype == "int32" else 1e6
    x = np.array([[start], [start + 2]], dtype)
    source, model = (
        keras.Sequential([keras.Input((1,), dtype=dtype), PolynomialExpansion(2)]) for _ in "ab"
    )
    source.layers[0].adapt(x)
    model.set_weights(source.get_weights())
    for out in (model.predict(x, verbose=0), ops.convert_to_numpy(model(x))):
        assert out.dtype == np.float32
        assert_close(out, [[-1, -1], [1, 1]], "f")


def test_a_parabola_in_years_is_learned():
    keras.utils.set_random_seed(0)
    years = np.arange(2000, 2026, dtype="float32")[:, None]
    y = (years - 2012) ** 2 / 100
    layer = PolynomialExpansion(2, family="legendre", domain=polycore.domain_of(years))
    model = keras.Sequential([keras.Input((1,)), layer, layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.5), "mse")
    model.fit(np.tile(years, (100, 1)), np.tile(y, (100, 1)), 26, shuffle=False, verbose=0)
    assert abs(model.predict(years, verbose=0) - y).max() < 1e-4


def test_a_sequential_does_not_round_the_input_to_a_half():
    model = keras.Sequential([PolynomialExpansion(1, dtype="mixed_bfloat16")])
    assert model.predict(np.float32([[2025]]), verbose=0).tolist() == [[2025]]


def test_a_far_domain_survives_compilation():
    model = model_of(PolynomialExpansion(1, domain=(1.7e9, 1.7e9 + 3700)))
    model.compile(jit_compile=BACKEND != "torch")
    assert_close(model.predict(np.float32([[1.7e9]]), verbose=0), [[-1]], "f")


def write_weights(path, model, arrays):
    """A weights file for the model, whose layer's entries are replaced."""
    model.save_weights(path)
    with h5py.File(path, "r+") as file:
        group = file["layers/polynomial_expansion/vars"]
        for position, array in enumerate(arrays):
            del group[str(position)]
            group[str(position)] = array
    return path


def ways_in(model, tmp_path):
    path = tmp_path / "case.weights.h5"
    return {
        "layer": model.layers[0].set_weights,
        "model": model.set_weights,
        "file": lambda arrays: model.load_weights(write_weights(path, model, arrays)),
        "adapt": lambda _: model.layers[0].adapt(HUGE),
    }


def assert_refused(model, change, message):
    before = model.get_weights()
    with pytest.raises(ValueError, match=message):
        change()
    for old, new in zip(before, model.get_weights(), strict=True):
        np.testing.assert_array_equal(old, new)


@pytest.mark.parametrize("way", ["layer", "model", "file", "adapt"])
def test_statistics_that_arrive_after_compiling_are_served_or_refused(way, tmp_path):
    model = model_of(PolynomialExpansion(6))
    model.compile(jit_compile=BACKEND != "torch")
    model.predict(HUGE / 1e9, verbose=0)
    write, arrays = ways_in(model, tmp_path)[way], weights_for(HUGE, 6)
    if HAS_FLOAT64:
        write(arrays)
        assert_close(model.predict(HUGE, verbose=0), standardized(HUGE, degree=6), "f")
    else:
        assert_refused(model, lambda: write(arrays), "JAX_ENABLE_X64=1")


@pytest.mark.parametrize("way", ["layer", "model", "file"])
@pytest.mark.parametrize(
    ("position", "value", "message"),
    [(0, -1, "count holds -1"), (1, np.nan, "means holds nan"), (2, 0, "stds holds 0")],
)
def test_unsound_statistics_change_nothing(way, position, value, message, tmp_path):
    model, arrays = model_of(PolynomialExpansion(2)), weights_for(X[:, :1], 2)
    model.layers[0].adapt(X[:5, 1:2])
    arrays[position] = np.full_like(arrays[position], value)
    assert_refused(model, lambda: ways_in(model, tmp_path)[way](arrays), message)


def test_one_weight_is_checked_beside_the_others():
    model = model_of(PolynomialExpansion(1))
    model.layers[0].means.assign([2.0])
    model.layers[0].stds.assign([4.0])
    assert_refused(model, lambda: model.layers[0].stds.assign([0.0]), "stds holds 0")
    assert model.predict(np.float32([[10]]), verbose=0).tolist() == [[2]]


@pytest.mark.parametrize("options", [{"degree": 3}, {"domain": (0, 1)}, {"family": "legendre"}])
def test_weights_of_another_basis_are_refused(options, tmp_path):
    source, model = model_of(PolynomialExpansion(**options)), model_of(PolynomialExpansion(2))
    source.layers[0].adapt(X[:, :1])
    source.save_weights(path := tmp_path / "other.weights.h5")
    assert_refused(model, lambda: model.load_weights(path), "Basis")


def test_weights_of_another_size_are_refused(tmp_path):
    model = model_of(PolynomialExpansion(2))
    for way in ("layer", "model", "file"):
        write = ways_in(model, tmp_path)[way]
        assert_refused(model, lambda write=write: write(weights_for(X[:, :1], 3)), "shape")


def test_a_model_file_is_served_or_refused_on_loading(tmp_path):
    x, model = np.float32([[1e13], [2e13], [4e13]]), model_of(PolynomialExpansion(3))
    model.save(tmp_path / "blank.keras")
    weights = write_weights(tmp_path / "model.weights.h5", model, weights_for(x, 3))
    with (
        zipfile.ZipFile(tmp_path / "blank.keras") as blank,
        zipfile.ZipFile(path := tmp_path / "model.keras", "w") as archive,
    ):
        for name in blank.namelist():
            archive.writestr(name, weights.read_bytes() if "weights" in name else blank.read(name))
    if HAS_FLOAT64:
        loaded = keras.saving.load_model(path)
        assert_close(loaded.predict(x, verbose=0), standardized(x, degree=3), "f")
    else:
        with pytest.raises(ValueError, match="JAX_ENABLE_X64=1"):
            keras.saving.load_model(path)


@pytest.fixture
def keep_64_bits():
    """Does what the refusals advise; called with False, it undoes that."""

    def switch(on=True):
        keras.config.set_floatx("float64" if on else "float32")
        if BACKEND == "torch":
            keras.config.set_x64_mode("explicit_x64" if on else "off")
        if BACKEND == "jax":
            import jax

            jax.config.update("jax_enable_x64", on)

    policy = keras.config.dtype_policy()
    yield switch
    switch(False)
    keras.config.set_dtype_policy(policy)


@pytest.mark.parametrize("x", [SECONDS, np.int64(SECONDS) + 1_700_000_000_000], ids=["s", "ms"])
def test_timestamps_that_keras_would_narrow_are_refused_with_a_remedy(x, keep_64_bits, tmp_path):
    def adapted():
        model = model_of(PolynomialExpansion(1), x.dtype.name)
        model.layers[0].adapt(x)
        return model

    is_narrowed = BACKEND != "tensorflow" or x.dtype != np.int64
    if is_narrowed:
        with pytest.raises(ValueError, match="set_floatx"):
            adapted()
        keep_64_bits()
    model = adapted()
    assert_close(model.predict(x, verbose=0), standardized(x - x[0], degree=1), "f")
    model.save(tmp_path / "model.keras")
    keep_64_bits(False)
    if is_narrowed:
        with pytest.raises(ValueError, match=r"set_floatx|JAX_ENABLE_X64"):
            keras.saving.load_model(tmp_path / "model.keras").predict(x, verbose=0)


def test_an_input_too_narrow_for_the_data_is_refused(keep_64_bits):
    keep_64_bits()
    model, message = model_of(PolynomialExpansion(1), "float32"), 'keras.Input dtype="float64"'
    assert_refused(model, lambda: model.layers[0].adapt(SECONDS), message)
    layer = PolynomialExpansion(1)
    layer.adapt(SECONDS)
    layer.set_weights(layer.get_weights())
    for use in (lambda: model_of(layer, "float32"), lambda: layer(np.float32(SECONDS))):
        with pytest.raises(ValueError, match=message):
            use()
    layer.set_weights(weights_for(X[:, :1], 1))
    predicted = model_of(layer, "float32").predict(X[:, :1], verbose=0)
    assert_close(predicted, standardized(X[:, :1], degree=1), "f")


def test_a_far_domain_refuses_an_input_that_keras_would_narrow(keep_64_bits):
    def predict():
        layer = PolynomialExpansion(1, domain=polycore.domain_of(SECONDS))
        return model_of(layer, "float64").predict(SECONDS, verbose=0)

    with pytest.raises(ValueError, match="set_floatx"):
        predict()
    keep_64_bits()
    assert_close(predict()[:, 0], np.linspace(-1, 1, 600), "f")


@pytest.mark.parametrize(
    "x",
    [
        SECONDS,
        np.int64(SECONDS) + 1_700_000_000_000,
        pl.DataFrame({"when": np.int64(SECONDS[:, 0] * 1000).astype("M8[ms]")}),
    ],
    ids=["s", "ms", "frame"],
)
def test_timestamps_given_to_the_layer_itself_are_served_or_refused(x):
    layer = PolynomialExpansion(1, domain=polycore.domain_of(x))
    if HAS_FLOAT64:
        assert_close(ops.convert_to_numpy(layer(x))[:, 0], np.linspace(-1, 1, 600), "f")
    else:
        with pytest.raises(ValueError, match="JAX_ENABLE_X64=1"):
            layer(x)


def test_long_integers_given_to_the_layer_itself_do_not_wrap():
    assert_close(ops.convert_to_numpy(PolynomialExpansion(1)(np.int64([[10**12]]))), [[1e12]], "f")


def test_q_norm_is_kept_in_the_config():
    layer = PolynomialExpansion.from_config(PolynomialExpansion(4, q_norm=0.5).get_config())
    assert_close(ops.convert_to_numpy(layer(X)), oracle.expand(X, degree=4, q_norm=0.5), "f")


def test_large_work_runs_the_kernels_in_fit(monkeypatch):
    ran, pull_back = [], HOST.kernels.pull_back
    monkeypatch.setattr(HOST.kernels, "pull_back", lambda *given: ran.append(pull_back(*given)))
    x = sample((5000, 3), np.float32)
    model = keras.Sequential([layers.Dense(3), PolynomialExpansion(3), layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(x, x[:, 0], batch_size=len(x), verbose=0)
    assert ran


def test_narrowing_is_judged_by_its_effect_on_the_terms():
    x = np.column_stack([sample((600, 1)) + 2000.1, SECONDS, np.full(600, 12345.678)])
    PolynomialExpansion(terms=[(0,), (0, 0, 0), (2,)]).adapt(x)
    for terms in ([(1,)], [(2, 2, 2)]):
        with pytest.raises(ValueError, match="Subtract an offset"):
            PolynomialExpansion(terms=terms).adapt(iter([x[:300], x[300:]]))


def test_a_device_without_float64(monkeypatch):
    """As Apple's GPU is. TensorFlow always has float64, if only on the CPU."""
    if BACKEND == "torch":
        monkeypatch.setattr("torch.backends.mps.is_available", lambda: True)
        assert backends.widest_float() == "float64"  # the CPU is in use
        with keras.device("meta"):
            assert backends.widest_float() == "float32"
        monkeypatch.setattr(backends, "widest_float", lambda: "float32")
    model = model_of(PolynomialExpansion(3), d=3)
    model.layers[0].adapt(X)
    assert_close(model.predict(X, verbose=0), standardized(X, degree=3), "f")
    assert model.layers[0].means.dtype == ("float64" if BACKEND == "tensorflow" else "float32")
    if BACKEND != "tensorflow":
        assert_refused(model, lambda: model.layers[0].adapt(X * 1e13), "no float64 here")
