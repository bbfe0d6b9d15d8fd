"""A JAX function to ONNX, for the operations that our backbones need. jax2onnx does more, but pins an older Orbax.

The function is traced at two batch sizes. A number that differs between the traces is linear in the batch size.
"""

import string
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import jax
import numpy as np
import onnx
from jax.extend.core import Literal
from onnx import helper, numpy_helper

OPSET, IR_VERSION = 18, 8
BATCHES = (2, 3)
# Smaller constants stay in the graph, where shape inference needs them. Others start on a page, to be mapped.
SMALLEST_EXTERNAL, PAGE = 1024, 4096
ELEMENTWISE = {
    **{name: name.capitalize() for name in ("add", "sub", "mul", "div", "max", "min", "neg", "abs", "pow")},
    **{name: name.capitalize() for name in ("exp", "log", "sqrt", "erf", "tanh")},
    **dict.fromkeys(("stop_gradient", "copy"), "Identity"),
    "logistic": "Sigmoid",
    "eq": "Equal",
    "lt": "Less",
    "gt": "Greater",
    "le": "LessOrEqual",
    "ge": "GreaterOrEqual",
}
REDUCTIONS = {"reduce_sum": "ReduceSum", "reduce_max": "ReduceMax", "reduce_min": "ReduceMin"}


class Untranslatable(Exception):
    """Names the operation."""


def to_onnx(
    function: Callable[[Any], dict[str, Any]],
    name: str,
    shape: tuple[int, ...],
    dtype: str,
    data: BinaryIO | None = None,
) -> onnx.ModelProto:
    """`function` takes a batch of arrays of `shape`, and gives named arrays with a row for each.

    If there is a file `data`, the weights are written to it as external data. It must lie beside the model's file.
    """
    (first, outputs), (second, _) = (
        jax.make_jaxpr(function, return_shape=True)(jax.ShapeDtypeStruct((batch, *shape), dtype)) for batch in BATCHES
    )
    graph = _Graph(name, data)
    for key, value in zip(sorted(outputs), graph.inline(first, second, [name]), strict=True):
        graph.nodes.append(helper.make_node("Identity", [value], [key]))

    def described(name: str, dtype: Any, shape: tuple[int, ...]) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, _type(dtype), ["batch", *shape])

    results = [described(key, each.dtype, each.shape[1:]) for key, each in sorted(outputs.items(), reverse=True)]
    body = helper.make_graph(graph.nodes, "predictor", [described(name, dtype, shape)], results, graph.constants)
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(body, opset_imports=opsets, ir_version=IR_VERSION, producer_name="pdg_jax")


def _type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _external(array: np.ndarray, name: str, data: BinaryIO) -> onnx.TensorProto:
    """Appends the array to `data`, and returns the tensor that points to it."""
    data.write(bytes(-data.tell() % PAGE))
    tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=_type(array.dtype))
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": Path(data.name).name, "offset": data.tell(), "length": array.nbytes}.items():
        tensor.external_data.add(key=key, value=str(value))
    data.write(array.tobytes())
    return tensor


class _Graph:
    """Values are known by their names."""

    def __init__(self, source: str, data: BinaryIO | None) -> None:
        self.data = data
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._sizes: dict[tuple[tuple[int, ...], ...], str] = {}
        self.batch = self.node("Shape", source, start=0, end=1)

    def node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(kind, inputs, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
        array, name = np.asarray(value, dtype), f"c{len(self.constants)}"
        if self.data and array.nbytes >= SMALLEST_EXTERNAL:
            self.constants.append(_external(array, name, self.data))
        else:
            self.constants.append(numpy_helper.from_array(array, name))
        return name

    def sizes(self, first: Sequence[int], second: Sequence[int]) -> str:
        """Integers, from their values in the two traces."""
        key, slope = (tuple(first), tuple(second)), np.subtract(second, first)
        if key not in self._sizes:
            name = self.constant(np.asarray(first) - slope * BATCHES[0])
            if slope.any():
                name = self.node("Add", name, self.node("Mul", self.batch, self.constant(slope)))
            self._sizes[key] = name
        return self._sizes[key]

    def inline(self, first: Any, second: Any, inputs: list[str]) -> list[str]:
        """Adds a closed jaxpr, given both its traces."""
        names = dict(zip(first.jaxpr.invars, inputs, strict=True))
        if len(first.eqns) != len(second.eqns):
            raise Untranslatable("Python code that depends on the batch size")
        # Constants are compared where they are used. Their lists may differ, by when Python collected garbage.
        constants, twins = (dict(zip(each.jaxpr.constvars, each.consts, strict=True)) for each in (first, second))

        def read(atom: Any, twin: Any) -> str:
            if isinstance(atom, Literal):
                if not np.array_equal(atom.val, twin.val):
                    raise Untranslatable("the batch size as a number")
                return self.constant(atom.val, twin.aval.dtype)
            if atom in constants and atom not in names:
                if twin not in twins or np.shape(constants[atom]) != np.shape(twins[twin]):
                    raise Untranslatable("Python code that depends on the batch size")
                names[atom] = self.constant(constants[atom], atom.aval.dtype)
            return names[atom]

        for equation, twin in zip(first.eqns, second.eqns, strict=True):
            arguments = list(map(read, equation.invars, twin.invars))
            inner = next((key for key in ("jaxpr", "call_jaxpr") if key in equation.params), None)
            if inner and equation.primitive.name in ("jit", "custom_jvp_call", "custom_vjp_call"):
                results = self.inline(equation.params[inner], twin.params[inner], arguments)
            elif equation.primitive.name == "unstack":
                indices = (self.constant(index) for index in range(len(equation.outvars)))
                results = [self.node("Gather", *arguments, index, axis=equation.params["axis"]) for index in indices]
            else:
                results = [self._operation(equation, twin, arguments)]
            names.update(zip(equation.outvars, results, strict=True))
        return list(map(read, first.jaxpr.outvars, second.jaxpr.outvars))

    def _operation(self, equation: Any, twin: Any, inputs: list[str]) -> str:
        name, params, node, constant = equation.primitive.name, equation.params, self.node, self.constant
        result = equation.outvars[0].aval
        shapes = (result.shape, twin.outvars[0].aval.shape)
        match name:
            case _ if name in ELEMENTWISE:
                return node(ELEMENTWISE[name], *inputs)
            case _ if name in REDUCTIONS:
                return node(REDUCTIONS[name], inputs[0], constant(params["axes"]), keepdims=0, noop_with_empty_axes=1)
            case "rsqrt":
                return node("Reciprocal", node("Sqrt", *inputs))
            case "square":
                return node("Mul", *inputs, *inputs)
            case "integer_pow":
                return node("Pow", *inputs, constant(params["y"], result.dtype))
            case "convert_element_type":
                return node("Cast", *inputs, to=_type(result.dtype))
            case "select_n" if len(inputs) == 3:
                return node("Where", inputs[0], inputs[2], inputs[1])
            case "reshape" | "squeeze" if params.get("dimensions") is None or name == "squeeze":
                return node("Reshape", *inputs, self.sizes(*shapes))
            case "broadcast_in_dim":
                new = [axis for axis in range(result.ndim) if axis not in params["broadcast_dimensions"]]
                return node(
                    "Expand", node("Unsqueeze", *inputs, constant(new)) if new else inputs[0], self.sizes(*shapes)
                )
            case "transpose":
                return node("Transpose", *inputs, perm=params["permutation"])
            case "concatenate":
                return node("Concat", *inputs, axis=params["dimension"])
            case "stack":
                axis = params["axis"]
                return node("Concat", *(node("Unsqueeze", each, constant([axis])) for each in inputs), axis=axis)
            case "slice":
                bounds = (self.sizes(params[key], twin.params[key]) for key in ("start_indices", "limit_indices"))
                strides = params["strides"] or [1] * result.ndim
                return node("Slice", *inputs, *bounds, constant(range(result.ndim)), constant(strides))
            case "rev":
                back = constant([-1] * len(params["dimensions"]))
                past = constant([-(2**62)] * len(params["dimensions"]))
                return node("Slice", *inputs, back, past, constant(params["dimensions"]), back)
            case "pad" if not any(inner for _, _, inner in params["padding_config"]):
                widths = np.array(params["padding_config"])[:, :2].T.ravel()
                return node("Pad", inputs[0], constant(widths), inputs[1]) if widths.any() else inputs[0]
            case "dot_general":
                return self._product(equation, inputs)
            case "conv_general_dilated" if set(params["lhs_dilation"]) == {params["batch_group_count"]} == {1}:
                return self._convolution(params, inputs)
        raise Untranslatable(name)

    def _convolution(self, params: dict[str, Any], inputs: list[str]) -> str:
        """ONNX has the channels before the rows. Runtimes cancel the transpositions between two layers."""
        image_order, kernel_order, result_order = params["dimension_numbers"]
        result = self.node(
            "Conv",
            self.node("Transpose", inputs[0], perm=image_order),
            self.node("Transpose", inputs[1], perm=kernel_order),
            strides=params["window_strides"],
            pads=np.array(params["padding"]).T.ravel().tolist(),
            dilations=params["rhs_dilation"],
            group=params["feature_group_count"],
        )
        return self.node("Transpose", result, perm=np.argsort(result_order).tolist())

    def _product(self, equation: Any, inputs: list[str]) -> str:
        summed, shared = equation.params["dimension_numbers"]
        ranks = [each.aval.ndim for each in equation.invars]
        free = [[axis for axis in range(ranks[at]) if axis not in (*summed[at], *shared[at])] for at in (0, 1)]
        orders = ([*shared[0], *free[0], *summed[0]], [*shared[1], *summed[1], *free[1]])
        left, right = (
            name if order == sorted(order) else self.node("Transpose", name, perm=order)
            for name, order in zip(inputs, orders, strict=True)
        )
        if len(summed[0]) == len(free[0]) == len(free[1]) == 1:
            return self.node("MatMul", left, right)
        letters = iter(string.ascii_lowercase)
        b, m, k, n = ("".join(next(letters) for _ in axes) for axes in (shared[0], free[0], summed[0], free[1]))
        return self.node("Einsum", left, right, equation=f"{b}{m}{k},{b}{k}{n}->{b}{m}{n}")
