"""A builder of ONNX graphs, with NumPy-like tensors. Equal nodes and constants are added once."""

import hashlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

ML_DOMAIN, CONTRIB_DOMAIN = "ai.onnx.ml", "com.microsoft"
_OPSETS = {"": 21, ML_DOMAIN: 5, CONTRIB_DOMAIN: 1}
_IR_VERSION = 10
_BOOLEAN_OPERATORS = {"Equal", "Greater", "GreaterOrEqual", "IsNaN", "Less", "RegexFullMatch"}


@dataclass
class _Scope:
    """The main graph, or the body of a loop at the nesting level `depth`."""

    depth: int = 0
    nodes: dict[str, onnx.NodeProto] = field(default_factory=dict)
    constants: dict[str, onnx.TensorProto] = field(default_factory=dict)

    def build_graph(
        self, inputs: list[onnx.ValueInfoProto], outputs: list[onnx.ValueInfoProto]
    ) -> onnx.GraphProto:
        nodes, constants = list(self.nodes.values()), list(self.constants.values())
        return helper.make_graph(nodes, f"scope{self.depth}", inputs, outputs, constants)


class Graph:
    """Collects nodes. A tensor is named by the hash of its node, so equal ones are shared."""

    def __init__(self) -> None:
        self._scope = _Scope()
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []

    def add_input(self, name: str, dtype: Any) -> Tensor:
        """Declare the `[N, 1]` input `name`. The `dtype` of strings is `object`."""
        tensor = Tensor(self, name, np.dtype(dtype))
        self._inputs.append(tensor.describe(["N", 1]))
        return tensor

    def add_output(self, name: str, tensor: Tensor, *shape: int | str) -> None:
        self._scope.nodes[name] = helper.make_node("Identity", [tensor.name], [name])
        self._outputs.append(Tensor(self, name, tensor.dtype).describe(shape))

    def add_constant(self, value: Any, dtype: Any = None) -> Tensor:
        array = np.asarray(value, dtype)
        array = array.astype(object) if array.dtype.kind == "U" else array
        proto = numpy_helper.from_array(array)
        proto.name = self._create_name(proto.SerializeToString())
        self._scope.constants.setdefault(proto.name, proto)
        return Tensor(self, proto.name, array.dtype)

    def add_node(
        self,
        operator: str,
        inputs: Sequence[Tensor],
        output_count: int = 1,
        domain: str = "",
        **attributes: Any,
    ) -> list[str]:
        """Add a node unless an equal one exists, and return the names of its outputs."""
        node = helper.make_node(operator, [tensor.name for tensor in inputs], [], domain=domain)
        node.attribute.extend(itertools.starmap(_create_attribute, attributes.items()))
        name = self._create_name(node.SerializeToString())
        node.output.extend(f"{name}_{index}" for index in range(output_count))
        return list(self._scope.nodes.setdefault(name, node).output)

    def add_loop(
        self, count: Tensor, state: Tensor, step: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        """Return `state` after `state = step(index, state)` for each index below `count`."""
        outer_scope, self._scope = self._scope, _Scope(self._scope.depth + 1)
        index = Tensor(self, self._create_name(b"index"), np.dtype(np.int64))
        condition = Tensor(self, self._create_name(b"condition"), np.dtype(bool))
        body_state = replace(state, name=self._create_name(b"state"))
        inputs = [index.describe([]), condition.describe([]), body_state.describe()]
        outputs = [condition.apply("Identity").describe([]), step(index, body_state).describe()]
        body = self._scope.build_graph(inputs, outputs)
        self._scope = outer_scope
        (name,) = self.add_node("Loop", [count, self.add_constant(True), state], body=body)
        return replace(state, name=name)

    def build_model(self) -> onnx.ModelProto:
        graph = self._scope.build_graph(self._inputs, self._outputs)
        opsets = list(itertools.starmap(helper.make_opsetid, _OPSETS.items()))
        return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)

    def _create_name(self, content: bytes) -> str:
        """Return a name that depends only on `content` and the scope's depth."""
        return f"t{self._scope.depth}_{hashlib.sha256(content).hexdigest()[:16]}"


def _create_attribute(name: str, value: Any) -> onnx.AttributeProto:
    """A list holds integers. `make_attribute` would check each of a forest's millions."""
    if isinstance(value, list):
        return onnx.AttributeProto(name=name, type=onnx.AttributeProto.INTS, ints=value)
    is_array = isinstance(value, np.ndarray)
    return helper.make_attribute(name, numpy_helper.from_array(value) if is_array else value)


def _define_operator(operator: str, is_reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def apply(tensor: Tensor, other: Any) -> Tensor:
        other = tensor.convert_operand(other)
        return other.apply(operator, tensor) if is_reflected else tensor.apply(operator, other)

    return apply


@dataclass(frozen=True)
class Tensor:
    """A value in `graph`. An operand of its arithmetic that is no `Tensor` gets its `dtype`."""

    graph: Graph
    name: str
    dtype: np.dtype
    is_sequence: bool = False

    # Makes NumPy defer to the reflected operators.
    __array_ufunc__ = None
    __add__ = __radd__ = _define_operator("Add")
    __mul__ = __rmul__ = _define_operator("Mul")
    __sub__, __rsub__ = _define_operator("Sub"), _define_operator("Sub", True)
    __truediv__, __rtruediv__ = _define_operator("Div"), _define_operator("Div", True)
    __matmul__, __mod__ = _define_operator("MatMul"), _define_operator("Mod")
    __gt__, __lt__ = _define_operator("Greater"), _define_operator("Less")
    __ge__, equals = _define_operator("GreaterOrEqual"), _define_operator("Equal")
    __and__, __or__ = _define_operator("And"), _define_operator("Or")
    maximum, minimum = _define_operator("Max"), _define_operator("Min")

    def __invert__(self) -> Tensor:
        return self.apply("Not")

    def __floordiv__(self, divisor: Any) -> Tensor:
        """Integer tensors must not be negative, as `Div` truncates."""
        return (self / divisor).apply("Floor") if self.dtype.kind == "f" else self / divisor

    def apply(self, operator: str, *operands: Any, dtype: Any = None, **attributes: Any) -> Tensor:
        """Return the output of `operator` on this tensor and `operands`, which keep their types."""
        inputs = [x if isinstance(x, Tensor) else self.graph.add_constant(x) for x in operands]
        (name,) = self.graph.add_node(operator, [self, *inputs], **attributes)
        dtype = bool if operator in _BOOLEAN_OPERATORS else dtype or self.dtype
        return Tensor(self.graph, name, np.dtype(dtype), operator.startswith("Sequence"))

    def convert_operand(self, value: Any) -> Tensor:
        return value if isinstance(value, Tensor) else self.graph.add_constant(value, self.dtype)

    def astype(self, dtype: Any) -> Tensor:
        if self.dtype == dtype:
            return self
        return self.apply("Cast", to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), dtype=dtype)

    def replace_where(self, condition: Tensor, value: Any) -> Tensor:
        return condition.apply("Where", self.convert_operand(value), self, dtype=self.dtype)

    def clip(self, low: float, high: float) -> Tensor:
        return self.apply("Clip", self.convert_operand(low), self.convert_operand(high))

    def reshape(self, *shape: int) -> Tensor:
        """A size of 0 keeps that of the same axis."""
        return self.apply("Reshape", shape)

    def reduce(self, operator: str, axis: int = 1, keepdims: bool = True) -> Tensor:
        return self.apply(f"Reduce{operator}", [axis], keepdims=int(keepdims))

    def select_columns(self, indices: Any) -> Tensor:
        return self.apply("Gather", np.asarray(indices, np.int64), axis=1)

    def slice_axis(self, start: int, stop: int | None, axis: int = 1) -> Tensor:
        return self.apply("Slice", [start], [np.iinfo("i8").max if stop is None else stop], [axis])

    def compress(self, mask: Tensor) -> Tensor:
        """Return `self[mask]`, as a vector."""
        return self.apply("Compress", mask.reshape(-1))

    def look_up(self, table: np.ndarray) -> Tensor:
        """Return `table[self]`."""
        return self.graph.add_constant(table).apply("Gather", self)

    def map_values(self, keys: np.ndarray, values: np.ndarray, default: Any) -> Tensor:
        """Replace each of `keys` with its entry in `values`, and other values with `default`."""
        return self.apply(
            "LabelEncoder",
            domain=ML_DOMAIN,
            dtype=values.dtype,
            keys_tensor=keys,
            values_tensor=values,
            default_tensor=np.array([default], values.dtype),
        )

    def get_size(self, axis: int) -> Tensor:
        """Return the size of `axis`, as a scalar."""
        return self.apply("Shape", dtype=np.int64).apply("Gather", axis)

    def describe(self, shape: Sequence[int | str] | None = None) -> onnx.ValueInfoProto:
        create = (
            helper.make_tensor_sequence_value_info
            if self.is_sequence
            else helper.make_tensor_value_info
        )
        return create(self.name, helper.np_dtype_to_tensor_dtype(self.dtype), shape)


def concatenate(tensors: Sequence[Tensor], axis: int = 1) -> Tensor:
    first, *others = tensors
    return first.apply("Concat", *others, axis=axis) if others else first


def compute_weighted_sum(tensors: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    terms = [x if weight == 1 else x * weight for x, weight in zip(tensors, weights, strict=True)]
    return terms[0].apply("Sum", *terms[1:]) if terms[1:] else terms[0]
