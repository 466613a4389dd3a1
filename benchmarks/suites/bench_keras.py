"""The Keras layer on TensorFlow."""

import os
from functools import partial
from typing import Any

from benchmarks import rivals
from benchmarks.cases import USUAL, Case
from benchmarks.contests import first_gradient, first_terms
from benchmarks.tables import Race
from benchmarks.timing import Call, Contest


def use_backend(name: str) -> None:
    """Keras chooses at import, so each backend has a suite, and with it a process."""
    os.environ["KERAS_BACKEND"] = name
    import keras

    if keras.backend.backend() != name:
        raise RuntimeError(f"Keras was imported on {keras.backend.backend()}, expected {name}")


def keras_call(
    case: Case, with_gradient: bool = False, xla: tuple[bool, ...] = (False, True)
) -> Contest:
    """Ours runs in the first mode of `xla`, the rivals in each. The batch size is left open."""
    use_backend("tensorflow")
    import tensorflow as tf

    from polycore.adapters.keras import PolynomialExpansion

    x, g = case.points(), case.random(len(case.terms), 1)
    tensors = [tf.constant(x), *[tf.constant(g)] * with_gradient]

    def call(form: Any, jit_compile: bool) -> Call:
        def step(x: Any, g: Any) -> Any:
            with tf.GradientTape() as tape:
                tape.watch(x)
                terms = form(x)
            return terms, tape.gradient(terms, x, g)

        signature = [tf.TensorSpec([None, each.shape[1]], each.dtype) for each in tensors]
        compiled = tf.function(step if with_gradient else form, signature, False, jit_compile)
        return (lambda: compiled(*tensors)[1]) if with_gradient else partial(compiled, *tensors)

    calls = {
        f"{'XLA' if jit else 'tf.function'} {name}": call(form, jit)
        for name, form in rivals.tensorflow_forms(case).items()
        for jit in xla
    }
    layer = PolynomialExpansion(**case.options, dtype=case.dtype)
    layer.build(x.shape)
    if with_gradient:
        return Contest(call(layer, xla[0]), calls, first_gradient(case, x, g))
    return Contest(call(layer, xla[0]), calls, first_terms(case, x))


def fit_contest(case: Case, forms: dict[str, rivals.Form]) -> Contest:
    """One epoch of 200 batches."""
    import keras

    from polycore.adapters.keras import PolynomialExpansion

    x = case._replace(rows=200 * case.rows).points()

    def call(layer: Any) -> Call:
        model = keras.Sequential(
            [keras.layers.Dense(case.inputs, "tanh"), layer, keras.layers.Dense(1)]
        )
        model.compile("adam", "mse")
        return partial(model.fit, x, x[:, 0], batch_size=case.rows, verbose=0)

    shape = (len(case.terms),)
    calls = {name: call(keras.layers.Lambda(form, shape)) for name, form in forms.items()}
    return Contest(call(PolynomialExpansion(**case.options)), calls, None)


def keras_fit(case: Case) -> Contest:
    use_backend("tensorflow")
    return fit_contest(case, rivals.tensorflow_forms(case))


BATCHES = [Case(32, 4, 3), Case(256, 10, 2)]
STANDARDIZES = "The layer also standardizes by its weights, which the plain forms do not."
keras_step = partial(keras_call, with_gradient=True)

TITLE = "Keras on TensorFlow"
TABLES = [
    Race("Forward, large", keras_call, USUAL[:2], 1),
    Race("Forward and gradient, large", keras_step, USUAL, 6, bar="Keras forward + gradient"),
    Race(
        "Forward and gradient, small",
        partial(keras_step, xla=(False,)),
        BATCHES,
        1,
        note=STANDARDIZES,
    ),
    Race(
        "Forward and gradient under XLA",
        partial(keras_step, xla=(True,)),
        BATCHES + USUAL[:1],
        1,
        note=STANDARDIZES,
    ),
    Race("`model.fit`, 200 batches", keras_fit, BATCHES[:1], 1),
]
