"""A whole model as one graph, from raw cells to the columns of `predict`. SQL and ONNX are two spellings of it."""

from dataclasses import dataclass

from linfold.core.design.symbolic import Node, SymbolicEntries, apply, as_node, in_order, total
from linfold.core.prediction.model import Model
from linfold.datasets.predictions import prediction_schema
from linfold.errors import InputError
from linfold.export.functions import LARGEST
from linfold.export.row import Row
from linfold.export.rules import outputs_of

MOST_PRODUCTS = 200_000
"""Of a coefficient and a value, for one row."""


@dataclass(frozen=True)
class Features:
    """All that the coefficients and the decision rule take."""

    row: Row
    entries: list[SymbolicEntries]
    """Of each term."""
    offset: Node
    exposure: Node | None
    """What multiplies a predicted rate."""

    @staticmethod
    def of(model: Model) -> Features:
        row, encoder, predictor = Row(model), model.encoder, model.predictor
        entries = [term.symbolic(row) for term in model.design.terms]
        offset, exposure = as_node(0), None
        if encoder.offset and "offset" not in predictor.ignored:
            offset = row.required(encoder.offset)
        if encoder.exposure:
            exposure = row.required(encoder.exposure)
            row.refusals[f"{encoder.exposure!r} is not positive"] = exposure <= 0
            if not predictor.is_rate and "exposure" not in predictor.ignored:
                offset += apply("log", exposure)
        return Features(row, entries, offset, exposure if predictor.is_rate else None)


@dataclass(frozen=True)
class Graph:
    """It serves one export, which may rewrite its nodes."""

    inputs: list[Node]
    """In the order of the model's columns."""
    outputs: dict[str, Node]
    refusals: dict[str, Node]
    """The conditions under which `predict` gives an error, by reason."""
    na_values: tuple[str, ...]

    @staticmethod
    def of(model: Model) -> Graph:
        features, predictor = Features.of(model), model.predictor
        products = len(predictor.intercept) * sum(len(entries.values) for entries in features.entries)
        if products > MOST_PRODUCTS:
            raise InputError(f"A row takes {products:,} products, and the limit for export is {MOST_PRODUCTS:,}.")
        row, terms = features.row, list(zip(features.entries, model.design.slots, strict=True))
        for term, entries in zip(model.design.terms, features.entries, strict=True):
            if any(node.operation == "call" for node in in_order([entries.first])):
                raise InputError(
                    f"SQL and ONNX cannot express the term {term.name!r}, for lack of its hash function. "
                    "Train with --max-levels in place of --hash, or score with `linfold predict`."
                )
        predictors = [
            total([intercept, *(entries.times(coef[slots]) for entries, slots in terms), features.offset])
            for intercept, coef in zip(predictor.intercept, predictor.coef.T, strict=True)
        ]
        outputs = outputs_of(model, predictors)
        if features.exposure is not None:
            outputs = [rate * features.exposure for rate in outputs]
        refusals = row.refusals | {"the linear predictor is not finite": ~(abs(predictors[0]) <= LARGEST)}
        places = {name: place for place, name in enumerate(model.encoder.inputs)}
        inputs = sorted(row.inputs.values(), key=lambda node: places[node.data])
        return Graph(inputs, dict(zip(prediction_schema(model).names, outputs, strict=True)), refusals, row.na_values)
