"""Statistics as tensors: those that a user passes, and a `Standardizer`'s."""

import weakref
from collections.abc import Sequence

import tensorflow as tf

from polycore.adapters.tensorflow import internals
from polycore.standardizer import Standardizer

_OUTDATED = (
    "It was saved before with a Standardizer that has since been updated. Make a new tf.function, "
    "and save that."
)
_variables: weakref.WeakKeyDictionary[Standardizer, list[tf.Variable]] = weakref.WeakKeyDictionary()


def accept_statistics(statistics: Sequence[object], n_terms: int) -> list[tf.Tensor]:
    tensors = [tf.convert_to_tensor(each, dtype_hint=tf.float64) for each in statistics]
    if [(each.shape, each.dtype) for each in tensors] != [((n_terms,), tf.float64)] * 2:
        raise ValueError(f"statistics must be (means, stds), both float64 with shape ({n_terms},)")
    return tensors


def statistics_of(standardizer: Standardizer) -> Sequence[object] | None:
    """The means and deviations, in a form that follows updates if a graph is being traced."""
    if tf.executing_eagerly():
        return standardizer.statistics and standardizer.statistics[:2]
    if internals.is_exporting():
        # An export is a snapshot, but TensorFlow keeps its trace for the function's next export.
        standardizer.after_next_update(internals.saving_blocker(_OUTDATED))
        return standardizer.means, standardizer.stds
    if standardizer not in _variables:
        with tf.init_scope():
            arrays = standardizer.means, standardizer.stds
            _variables[standardizer] = [tf.Variable(each, trainable=False) for each in arrays]
        _follow(standardizer)
    return _variables[standardizer]


def _follow(standardizer: Standardizer) -> None:
    """Copies the statistics into their variables, now and after every update."""
    standardizer.after_next_update(lambda: _follow(standardizer))
    means, stds = _variables[standardizer]
    with tf.init_scope():
        means.assign(standardizer.means)
        stds.assign(standardizer.stds)
