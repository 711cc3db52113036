"""A model's graph in ONNX. Every number is a double, and every tensor has one entry for each row."""

from collections import Counter
from collections.abc import Sequence
from itertools import count
from math import inf, nan
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from linfold import __version__
from linfold.core.design.symbolic import RESPELLED_NUMBER, Node, choose, in_order, lookup
from linfold.datasets.cells.text import NUMBER_MARKERS
from linfold.errors import InputError
from linfold.export.functions import date_of, days_of
from linfold.export.graph import Graph

OPSETS = {"": 20, "ai.onnx.ml": 4}
"""The first that can split text and look up doubles."""
IR_VERSION = 9
_OPERATORS = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "power": "Pow",
    "min": "Min",
    "max": "Max",
    "log": "Log",
    "exp": "Exp",
    "sqrt": "Sqrt",
    "abs": "Abs",
    "floor": "Floor",
    "is_missing": "IsNaN",
    "less": "Less",
    "less_equal": "LessOrEqual",
    "equal": "Equal",
    "and": "And",
    "or": "Or",
    "not": "Not",
}
_CLOCK = r"([01]?\d|2[0-3]):[0-5]\d(:[0-5]\d(\.\d+)?)?"
_DATE = rf"\d{{4}}-\d\d-\d\d([T ]{_CLOCK}(Z|[+-]\d\d(:\d\d)?)?)?"
_OTHER_SPACE = r"[\t-\r\x1c-\x1f\x{85}\pZ]"


def to_onnx(graph: Graph) -> bytes:
    """A row that `predict` would refuse makes the run fail, in a node that is named for the reason."""
    for name, uses in Counter([*(node.data for node in graph.inputs), *graph.outputs]).items():
        if uses > 1 or not name:
            why = "is also the name of an output" if name in graph.outputs else "is read both as text and as a number"
            raise InputError(f"ONNX cannot express column {name!r}, which {why}. Export SQL, or rename the column.")
    if not graph.inputs:
        raise InputError("ONNX cannot express a model that takes no column, since nothing would count its rows.")
    builder = _Builder(graph)
    builder.tensors_of(graph.inputs)
    for reason, condition in graph.refusals.items():
        builder.check(reason, builder.tensor(condition))
    outputs = []
    for name, node in graph.outputs.items():
        # Adding the checks keeps them from being pruned, and gives a constant an entry for each row.
        is_label = node.operation == "label"
        value = builder.add("Add", builder.tensor(node.arguments[0] if is_label else node), builder.checked)
        labels = np.array(node.data, object if isinstance(node.data[0], str) else None) if is_label else np.empty(0)
        builder.add("Identity", builder.take(value, labels) if is_label else value, outputs=[name])
        outputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(labels.dtype), ["n"]))
    kinds = {
        node.data: TensorProto.DOUBLE if node.operation == "number" else TensorProto.STRING for node in graph.inputs
    }
    inputs = [helper.make_tensor_value_info(name, kind, ["n"]) for name, kind in kinds.items()]
    model = helper.make_model(
        helper.make_graph(builder.nodes, "linfold", inputs, outputs, builder.constants),
        opset_imports=[helper.make_opsetid(*opset) for opset in OPSETS.items()],
        ir_version=IR_VERSION,
        producer_name="linfold",
        producer_version=__version__,
    )
    return bytes(model.SerializeToString())


class _Builder:
    def __init__(self, graph: Graph) -> None:
        self.markers = ("", "NaT", *NUMBER_MARKERS, *graph.na_values)
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self._tensors: dict[Node, str] = {}
        self._scalars: dict[str, str] = {}
        taken = {*(node.data for node in graph.inputs), *graph.outputs}
        self._names = (name for number in count() if (name := f"t{number}") not in taken)
        self.checked = self.scalar(0.0)
        """Zeros, once every check so far has passed."""
        self.tensors_of([*graph.refusals.values(), *graph.outputs.values()])

    def add(self, operator: str, *inputs: str, outputs: Sequence[str] = (), **attributes: Any) -> str:
        outputs = outputs or [next(self._names)]
        self.nodes.append(helper.make_node(operator, inputs, outputs, **attributes))
        return outputs[0]

    def constant(self, values: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(values), name := next(self._names)))
        return name

    def scalar(self, value: Any) -> str:
        if repr(value) not in self._scalars:
            self._scalars[repr(value)] = self.constant(np.array(value, object if isinstance(value, str) else None))
        return self._scalars[repr(value)]

    def take(self, index: str, table: Any, **attributes: Any) -> str:
        return self.add("Gather", self.constant(table), self.add("Cast", index, to=TensorProto.INT64), **attributes)

    def check(self, reason: str, condition: str) -> None:
        """ONNX has no assertion, but an index out of bounds is an error. The checks run in order."""
        index = self.add("Add", self.checked, self.add("Cast", condition, to=TensorProto.DOUBLE))
        self.checked = self.take(index, [0.0], name=f"Refused a row ({len(self.nodes)}): {reason}")

    def tensor(self, node: Node) -> str:
        if node not in self._tensors:
            self.tensors_of([node])
        return self._tensors[node]

    def tensors_of(self, results: Sequence[Node]) -> None:
        for node in in_order(results):
            if node not in self._tensors and node.operation != "label":
                self._tensors[node] = self._written(node, [self._tensors[part] for part in node.arguments])

    def _written(self, node: Node, parts: list[str]) -> str:
        data = node.data
        match node.operation:
            case "constant":
                return self.scalar(data)
            case "number" | "tensor":
                return str(data)
            case "text":
                return self._trimmed(data)
            case "seconds":
                return self.tensor(self._seconds(self._trimmed(data)))
            case "is_respelled_number":
                return self._matches(parts[0], RESPELLED_NUMBER)
            case "choose":
                value = parts[-1]
                for condition, chosen in reversed(list(zip(parts[:-1:2], parts[1::2], strict=True))):
                    value = self.add("Where", condition, chosen, value)
                return value
            case "take":
                return self.take(parts[0], data)
            case "band":
                is_reached = self.add("GreaterOrEqual", self._as_column(parts[0]), self.constant(data))
                counts = self.add("Cast", is_reached, to=TensorProto.DOUBLE)
                return self.add("ReduceSum", counts, self.scalar((1,)), keepdims=0)
            case "lookup":
                table, default = data
                keys = np.array(list(table), object if isinstance(next(iter(table)), str) else float)
                arrays = {
                    "keys": keys,
                    "values": np.array([*table.values()], float),
                    "default": np.array([default], float),
                }
                tensors = {f"{role}_tensor": numpy_helper.from_array(array) for role, array in arrays.items()}
                return self.add("LabelEncoder", parts[0], domain="ai.onnx.ml", **tensors)
        return self.add(_OPERATORS[node.operation], *parts)

    def _as_column(self, tensor: str) -> str:
        return self.add("Unsqueeze", tensor, self.scalar((1,)))

    def _matches(self, text: str, pattern: str) -> str:
        return self.add("RegexFullMatch", text, pattern=pattern)

    def _split(self, text: str, delimiter: str, most: int = 1) -> list[str]:
        """Into `most` + 1 parts, which are empty where there are fewer. No delimiter means spaces, and trims them."""
        # One more row with every part gives the result its full width, whatever the other rows hold.
        longer = self.add(
            "Concat", text, self.constant(np.array([(delimiter or " ").join("x" * (most + 1))], object)), axis=0
        )
        outputs = [next(self._names), next(self._names)]
        parts = self.add("StringSplit", longer, outputs=outputs, delimiter=delimiter, maxsplit=most)
        rows = self.add("Slice", parts, self.scalar((0,)), self.scalar((-1,)), self.scalar((0,)))
        return [self.add("Gather", rows, self.scalar(at), axis=1) for at in range(most + 1)]

    def _trimmed(self, column: str) -> str:
        [text] = self._split(column, "", 0)
        is_padded = self._matches(text, f"(?s){_OTHER_SPACE}.*|.*{_OTHER_SPACE}")
        self.check(f"{column!r} is padded with more than plain spaces", is_padded)
        return text

    def _seconds(self, text: str) -> Node:
        """From ISO 8601."""

        def given(tensor: str) -> Node:
            return Node("tensor", data=tensor)

        def number(digits: str) -> Node:
            return given(self.add("Cast", self.add("StringConcat", self.scalar("0"), digits), to=TensorProto.DOUBLE))

        def seconds(clock: str) -> Node:
            hours, minutes, rest = map(number, self._split(clock, ":", 2))
            return hours * 3600 + minutes * 60 + rest

        is_date, is_clock = self._matches(text, _DATE), self._matches(text, _CLOCK)
        clock = self.add("Where", is_clock, text, self.scalar("0:00"))
        moment = self.add("Where", is_date, text, self.add("StringConcat", self.scalar("1970-01-01 "), clock))
        year, month, rest, behind = self._split(moment, "-", 3)
        rest, ahead = self._split(self._split(rest, "Z")[0], "+")
        rest, after_t = self._split(rest, "T")
        day, after_space = self._split(rest, " ")
        date = [number(year), number(month), number(day)]
        days, clock = days_of(*date), self.add("StringConcat", after_t, after_space)
        _, true_month, true_day = date_of(days)
        is_time = (given(is_date) | given(is_clock)) & true_month.equals(date[1]) & true_day.equals(date[2])
        otherwise = lookup(given(text), dict.fromkeys(self.markers, nan), inf)
        return choose(is_time, days * 86400 + seconds(behind) - seconds(ahead) + seconds(clock), otherwise)
