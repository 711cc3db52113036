"""A model's inputs and outputs, as MLflow describes them."""

import json

import pyarrow as pa

from linfold.core.prediction.model import Model
from linfold.datasets.predictions import prediction_schema

_TYPES = {pa.bool_(): "boolean", pa.int64(): "long", pa.float64(): "double"}


def signature_of(model: Model) -> dict[str, str] | None:
    """For `ModelSignature.from_dict`. A model of sparse rows has no columns to name."""
    encoder = model.encoder
    if encoder.sparse:
        return None
    spelled = {c.name for c in encoder.numbers if c.order or c.is_time} | {c.name for c in encoder.categorical}
    inputs = {name: "string" if name in spelled or name in encoder.units else "double" for name in encoder.inputs}
    outputs = {field.name: _TYPES.get(field.type, "string") for field in prediction_schema(model)}
    return {"inputs": _described(inputs), "outputs": _described(outputs)}


def _described(types: dict[str, str]) -> str:
    return json.dumps([{"name": name, "type": kind, "required": True} for name, kind in types.items()])
