"""Converters for skl2onnx, which asks the estimators for them. The graphs need no polycore."""

from collections.abc import Callable

import numpy as np
from onnx import GraphProto, TensorProto, helper
from skl2onnx.common._container import ModelComponentContainer
from skl2onnx.common._topology import Operator, Scope
from skl2onnx.common.data_types import DoubleTensorType, FloatTensorType, StringTensorType
from sklearn.utils.validation import check_is_fitted

from polycore import lowered
from polycore.adapters.sklearn.onnx_graph import Graph, Tensor
from polycore.fitting.model.fitted import Model
from polycore.lowered import pairs

_LOWEST_OPSET = 11
# How many times smaller than its terms a prediction may be, and keep the digits of its type.
_MOST_CANCELLATION = {"float32": 1e7, "float64": 1e4}


def shape_terms(operator: Operator) -> None:
    _declare_output(operator, lambda estimator: estimator.n_output_features_)


def shape_predictions(operator: Operator) -> None:
    _declare_output(operator, lambda estimator: len(estimator._model.coef) // 2)


def _declare_output(operator: Operator, count_columns: Callable[..., int]) -> None:
    estimator, types = operator.raw_operator, [each.type for each in operator.inputs]
    check_is_fitted(estimator)
    shapes = [list(each.shape) for each in types]
    widths = [shape[1] if len(shape) == 2 else -1 for shape in shapes]
    is_right = None in widths or sum(widths) == estimator.n_features_in_
    if not is_right or -1 in widths or any(isinstance(each, StringTensorType) for each in types):
        raise ValueError(
            f"{type(estimator).__name__} is given {types}, expected numbers of shape "
            f"[None, {estimator.n_features_in_}]"
        )
    result = DoubleTensorType if _result_dtype(operator) == "float64" else FloatTensorType
    operator.outputs[0].type = result([shapes[0][0], count_columns(estimator)])


def _result_dtype(operator: Operator) -> str:
    is_double = any(isinstance(each.type, DoubleTensorType) for each in operator.inputs)
    return "float64" if is_double else "float32"


def convert_terms(scope: Scope, operator: Operator, container: ModelComponentContainer) -> None:
    is_single = all(isinstance(each.type, FloatTensorType) for each in operator.inputs)
    graph, x = _start(scope, operator, "float32" if is_single else "float64")
    basis = operator.raw_operator.basis_
    _finish(lowered.expand(graph, basis.plan, x, domain=basis.intervals), operator, container)


def convert_predictions(
    scope: Scope, operator: Operator, container: ModelComponentContainer
) -> None:
    """In float64, and again in double-double for the rows where the terms cancel."""
    model: Model = operator.raw_operator._model
    graph, x = _start(scope, operator, "float64")
    plan, domain, coef = model.basis.plan, model.basis.intervals, model.coef[: len(model.coef) // 2]
    plain = graph.apply("MatMul", lowered.expand(graph, plan, x, domain=domain), coef.T.copy())

    sizes = np.maximum(abs(model.basis.expand(model.x_range)).max(axis=0), 1)
    smallest = abs(coef) @ sizes / _MOST_CANCELLATION[_result_dtype(operator)]
    is_small = graph.cast(graph.apply("Less", graph.apply("Abs", plain), smallest), "float64")
    cancels = graph.cast(graph.apply("MatMul", is_small, np.ones((len(coef), 1))), "bool")
    rows = graph.apply("Transpose", graph.apply("NonZero", cancels))

    redo, keep = (Graph("float64", unique_name=graph.unique_name) for _ in range(2))
    index = redo.columns(rows, 0, 1)
    precise = pairs.evaluate(redo, plan, redo.apply("GatherND", x, index), model.coef, domain)
    result = graph.apply(
        "If",
        graph.cast(graph.apply("Size", rows), "bool"),
        then_branch=_branch(redo.apply("ScatterND", plain, index, precise)),
        else_branch=_branch(keep.cast(plain, "float64")),
    )
    _finish(result, operator, container)


def _branch(result: Tensor) -> GraphProto:
    output = helper.make_tensor_value_info(result.name, TensorProto.DOUBLE, [None, None])
    return helper.make_graph(result.graph.nodes, result.name, [], [output])


def _start(scope: Scope, operator: Operator, dtype: str) -> tuple[Graph, Tensor]:
    """A DataFrame's columns come as an input each."""
    graph = Graph(dtype, unique_name=scope.get_unique_variable_name)
    parts = [graph.cast(Tensor(graph, each.full_name), dtype) for each in operator.inputs]
    return graph, parts[0] if len(parts) == 1 else graph.concatenate(parts)


def _finish(result: Tensor, operator: Operator, container: ModelComponentContainer) -> None:
    if container.target_opset < _LOWEST_OPSET:
        raise ValueError(
            f"target_opset is {container.target_opset}, expected at least {_LOWEST_OPSET}"
        )
    graph = result.graph
    graph.cast(result, _result_dtype(operator))
    graph.nodes[-1].output[0] = operator.outputs[0].full_name
    for node in graph.nodes:
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        container.add_node(
            node.op_type, list(node.input), list(node.output), name=node.name, **attributes
        )
