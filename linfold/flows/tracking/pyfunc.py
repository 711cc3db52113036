"""The loader that MLflow calls to open one of our models, which then reads its own input.

MLflow would convert the input first, and has no setting against it. It refuses integers for doubles and categories for
strings, and its CSV reader takes the level None for a missing value. So two of its functions are wrapped, for models
of this loader alone.
"""

import io
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.pyfunc import scoring_server
from mlflow.types.schema import AnyType, ColSpec, Schema

from linfold.core.prediction.model import Model
from linfold.datasets.io.table import open_text_for
from linfold.datasets.predictions import predict_frame
from linfold.errors import InputError
from linfold.export.single_row import SingleRows


class _BadRequest(MlflowException, InputError):
    """The server shows only the message of an error of its own, and programs catch ours."""


@dataclass(frozen=True)
class _Served:
    model: Model
    single_rows: SingleRows

    def predict(self, model_input: Any) -> Any:
        if (results := self.single_rows.predict_frame(model_input)) is not None:
            return results
        try:
            if isinstance(model_input, bytes):
                model_input = open_text_for(self.model.encoder, model_input, "The request")
            return predict_frame(self.model, model_input)
        except InputError as error:
            raise _BadRequest.invalid_parameter_value(str(error)) from None


def _load_pyfunc(path: str) -> _Served:
    _leave_input_alone()
    model = Model.load(path)
    return _Served(model, SingleRows(model))


@cache
def _leave_input_alone() -> None:
    pyfunc: Any = import_module("mlflow.pyfunc")
    validate: Any = pyfunc._validate_prediction_input
    answer: Any = scoring_server.invocations

    def validated(data: Any, params: Any, input_schema: Any, params_schema: Any, flavor: Any = None) -> Any:
        if flavor == __name__:  # what is not a frame yet, such as a dictionary, MLflow makes one
            input_schema = None if isinstance(data, bytes | pd.DataFrame) else _untyped(input_schema)
        return validate(data, params, input_schema, params_schema, flavor)

    def answered(data: Any, content_type: str, model: Any, input_schema: Any) -> Any:
        if getattr(model, "loader_module", None) != __name__:
            return answer(data, content_type, model, input_schema)
        if (content_type or "").partition(";")[0].strip() != scoring_server.CONTENT_TYPE_CSV:
            return answer(data, content_type, model, _untyped(input_schema))
        predictions = model.predict(data.encode() if isinstance(data, str) else data)
        scoring_server.predictions_to_json(predictions, response := io.StringIO())
        return scoring_server.InvocationsResponse(response.getvalue(), 200, scoring_server.CONTENT_TYPE_JSON)

    pyfunc._validate_prediction_input, scoring_server.invocations = validated, answered


def _untyped(schema: Any) -> Any:
    return schema and Schema([ColSpec(AnyType(), name) for name in schema.input_names()])
