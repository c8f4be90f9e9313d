"""A model's file, its graphs, and the values of their constants."""

import collections
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from jaxquant._util.extras import optional

if TYPE_CHECKING:
    import onnx

# The package is optional, so only a type checker follows this name.
Node: TypeAlias = "onnx.NodeProto"

# The size limit of a protocol buffer. Larger weights lie in external files.
MAX_BYTES = 2**31 - 1
_MAX_CHAIN = 32
# Operators that exporters leave between a constant and its use. None enlarges its input.
_FOLDED = {"Identity", "Cast", "CastLike", "Clip", "Transpose"}
_FOLDED |= {"Reshape", "Flatten", "Squeeze", "Unsqueeze"}
_LITERALS = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}


def _load(path: str | os.PathLike[str]) -> "onnx.ModelProto":
    """The model, without its external data."""
    from google.protobuf.message import DecodeError

    if os.stat(path).st_size > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES} bytes, which no ONNX model is.")
    try:
        return optional("onnx").load(os.fspath(path), format="protobuf", load_external_data=False)
    except DecodeError:
        raise ValueError("it is not an ONNX model, or it is cut short.") from None


def attribute(node: Node, name: str, default: int | None = None) -> int:
    value = next((a.i for a in node.attribute if a.name == name), default)
    if value is None:
        raise ValueError(f"the attribute {name!r} is missing.")
    return value


def input_of(node: Node, index: int) -> str:
    return node.input[index] if index < len(node.input) else ""


def dtype_of(code: int) -> np.dtype | None:
    """The NumPy type of a `TensorProto.DataType`, if the installed onnx knows it."""
    try:
        return np.dtype(optional("onnx").helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        return None


def _inner(node: Node) -> list["onnx.GraphProto"]:
    return [g for a in node.attribute for g in ([a.g] if a.HasField("g") else a.graphs)]


def _graphs(graph: "onnx.GraphProto") -> Iterator["onnx.GraphProto"]:
    yield graph  # Recursion is safe: protocol buffers nest at most 100 deep.
    for node in graph.node:
        for inner in _inner(node):
            yield from _graphs(inner)


class Graph:
    """The constants of a `ModelProto` or of its file, and which node makes and takes each value.

    `operators` maps more operator types to functions of (graph, node) that constant-fold them.
    `tensors` are the constants that the file holds, `used` the names of those that have been read,
    and `fixed` the names of all values that no input affects.
    """

    def __init__(self, model: Any, operators: Mapping[str, Callable[..., np.ndarray]]) -> None:
        self._onnx, self._folder, self._operators = optional("onnx"), None, operators
        if isinstance(model, str | os.PathLike):
            self._folder, model = Path(model).parent, _load(model)
        if not model.HasField("graph"):
            raise ValueError("it is not an ONNX model: it has no graph.")
        self._opsets = {opset.domain: opset.version for opset in model.opset_import}
        self._depth, self._computed = 0, dict[str, np.ndarray]()
        graphs = list(_graphs(model.graph))
        self.nodes = [node for graph in graphs for node in graph.node if node.output]
        self.makers = {name: node for node in self.nodes for name in node.output}
        self.takers = collections.defaultdict(list)
        self.used: set[str] = set()
        named = [(t.name, t) for graph in graphs for t in graph.initializer]
        self.fixed = {name for name, _ in named}
        self.fixed |= {t.values.name for graph in graphs for t in graph.sparse_initializer}
        for node in self.nodes:
            for index, name in enumerate(node.input):
                self.takers[name].append((node, index))
            if self.fixed.issuperset(filter(None, node.input)) and not _inner(node):
                self.fixed.update(filter(None, node.output))
            if node.op_type == "Constant":
                named += [(node.output[0], t) for t in map(self._literal, node.attribute) if t]
        self.tensors = dict(named)
        # Sibling subgraphs, such as the branches of an If, may give one name to two tensors.
        self._twice = {n for n, t in named if t is not self.tensors[n] and t != self.tensors[n]}

    def _literal(self, a: "onnx.AttributeProto") -> "onnx.TensorProto | None":
        if a.name not in _LITERALS:
            return a.t if a.HasField("t") else None
        value = getattr(a, {"float": "f", "int": "i"}.get(a.name[6:], a.name[6:]))
        return self._onnx.numpy_helper.from_array(np.array(value, _LITERALS[a.name]))

    def origin(self, name: str) -> str:
        """The name of the stored tensor that `name` is a cast, rearrangement or rounding of."""
        for _ in range(_MAX_CHAIN):
            maker = self.makers.get(name)
            if name in self.tensors or not (maker and self._folds(maker)):
                break
            name = input_of(maker, 0)
        return name

    def _folds(self, node: Node) -> bool:
        return node.op_type in _FOLDED or node.op_type in self._operators

    def array(self, name: str, field: str) -> np.ndarray:
        """The value of a constant. Messages call it the `field` of the tensor that is read."""
        if name in self.tensors:
            return self._read(name, field)
        maker = self.makers.get(name)
        if name not in self.fixed or maker is None:
            raise ValueError(f"its {field!r} ({name!r}) is not a constant.")
        if not self._folds(maker) or self._depth == _MAX_CHAIN:
            raise ValueError(
                f"its {field!r} ({name!r}) is computed by {maker.op_type}. Fold the model's "
                "constants first."
            )
        # Values that one computation needs twice are kept until it ends.
        self._depth += 1
        try:
            if name not in self._computed:
                own = self._operators.get(maker.op_type)
                self._computed[name] = own(self, maker) if own else self._fold(maker, field)
            return self._computed[name]
        finally:
            self._depth -= 1
            if not self._depth:
                self._computed.clear()

    def _fold(self, node: Node, field: str) -> np.ndarray:
        from onnx.reference import ReferenceEvaluator

        feed = {name: self.array(name, field) for name in node.input if name}
        try:
            with np.errstate(all="ignore"):
                results: Any = ReferenceEvaluator(node, self._opsets).run(None, feed)
            return np.asarray(results[0])
        except Exception as error:  # A malformed node makes the evaluator raise anything.
            raise ValueError(f"the {node.op_type} of its {field!r} fails: {error!r}") from None

    def _read(self, name: str, field: str) -> np.ndarray:
        if name in self._twice:
            raise ValueError(f"its {field!r} ({name!r}) differs between subgraphs. Rename one.")
        self.used.add(name)
        tensor = self.tensors[name]
        if self._onnx.external_data_helper.uses_external_data(tensor):
            tensor = self._fetched(tensor, field)
        try:
            return self._onnx.numpy_helper.to_array(tensor)
        except (ValueError, TypeError, KeyError, IndexError) as error:
            raise ValueError(f"its {field!r} ({name!r}) is malformed: {error}") from None

    def _fetched(self, tensor: "onnx.TensorProto", field: str) -> "onnx.TensorProto":
        """Copies a tensor with its external data. Resolves symlinks first: onnx refuses them."""
        if self._folder is None:
            raise ValueError(f"its {field!r} is in an external file. Pass the model's path.")
        own, folder = self._onnx.TensorProto(), self._folder
        own.CopyFrom(tensor)
        invalid = self._onnx.checker.ValidationError
        try:
            for entry in (entry for entry in own.external_data if entry.key == "location"):
                relative = Path(os.path.normpath(entry.value))
                if relative.anchor or ".." in relative.parts:
                    raise ValueError(f"{entry.value!r} is outside the model's folder.")
                file = (self._folder / relative).resolve(strict=True)
                folder, entry.value = file.parent, file.name
            self._onnx.external_data_helper.load_external_data_for_tensor(own, str(folder))
        except (invalid, ValueError, TypeError, RuntimeError, OSError) as error:
            raise ValueError(
                f"the external data of its {field!r} cannot be read: {error}"
            ) from None
        own.data_location = self._onnx.TensorProto.DEFAULT
        return own
