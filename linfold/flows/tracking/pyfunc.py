"""The loader that MLflow calls to open one of our models."""

from dataclasses import dataclass
from typing import Any

from linfold.core.model.model import Model
from linfold.datasets.predictions import predict_frame


@dataclass(frozen=True)
class _Served:
    model: Model

    def predict(self, model_input: Any) -> Any:
        return predict_frame(self.model, model_input)


def _load_pyfunc(path: str) -> _Served:
    return _Served(Model.load(path))
