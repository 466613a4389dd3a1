"""The lowered form's primitives, as nodes of an ONNX graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from polycore import lowered


@dataclass(frozen=True)
class Tensor:
    graph: "Graph"
    name: str

    def __add__(self, other: "Tensor | float") -> "Tensor":
        return self.graph.apply("Add", self, other)

    def __sub__(self, other: "Tensor | float") -> "Tensor":
        return self.graph.apply("Sub", self, other)

    def __mul__(self, other: "Tensor | float") -> "Tensor":
        return self.graph.apply("Mul", self, other)

    def __truediv__(self, other: "Tensor | float") -> "Tensor":
        return self.graph.apply("Div", self, other)


@dataclass
class Graph(lowered.Primitives):
    """Collects nodes, for tensors of two axes. They mean the same in every opset from 11 on."""

    unique_name: Callable[[str], str] = field(kw_only=True)
    nodes: list[NodeProto] = field(default_factory=list, kw_only=True)

    def apply(
        self, operator: str, *operands: Tensor | np.ndarray | float, **attributes: object
    ) -> Tensor:
        inputs = [self._as_tensor(operand).name for operand in operands]
        output = self.unique_name(f"polycore_{operator}")
        self.nodes.append(helper.make_node(operator, inputs, [output], output, **attributes))  # type: ignore[arg-type]
        return Tensor(self, output)

    def _as_tensor(self, operand: Tensor | np.ndarray | float) -> Tensor:
        if isinstance(operand, Tensor):
            return operand
        is_table = isinstance(operand, np.ndarray)
        return self.constant(np.asarray(operand, None if is_table else self.dtype))

    def cast(self, values: Tensor, dtype: str) -> Tensor:
        return self.apply("Cast", values, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def constant(self, table: np.ndarray) -> Tensor:
        return self.apply("Constant", value=numpy_helper.from_array(table))

    def take(self, values: Tensor, index: np.ndarray) -> Tensor:
        return self.apply("Gather", values, index, axis=1)

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        return self.apply("Concat", *parts, axis=1)

    def ones_like(self, values: Tensor) -> Tensor:
        one = numpy_helper.from_array(np.ones(1, self.dtype))
        return self.apply("ConstantOfShape", self.apply("Shape", values), value=one)

    def columns(self, values: Tensor, start: int, stop: int) -> Tensor:
        return self.apply("Slice", values, *np.array([[start], [stop], [1]], np.int64))
