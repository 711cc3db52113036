"""Lays a model file out as an MLflow model.

`mlflow.pyfunc.save_model` writes the same files, but first reads the file list of every installed package.
"""

import json
import platform
from pathlib import Path

import mlflow
from mlflow.models import Model

from linfold import __version__
from linfold.flows.tracking.records import MODEL_FILE

LOADER = "linfold.flows.tracking.pyfunc"
DATA = f"data/{MODEL_FILE}"


def write_model_folder(folder: Path, model: Model, content: bytes) -> None:
    python, requirements = platform.python_version(), [f"mlflow=={mlflow.__version__}", f"linfold=={__version__}"]
    (folder / DATA).parent.mkdir()
    (folder / DATA).write_bytes(content)
    (folder / "requirements.txt").write_text("\n".join(requirements))
    conda = [f"python={python}", "pip", {"pip": requirements}]
    environments = {
        "conda.yaml": {"name": "mlflow-env", "channels": ["conda-forge"], "dependencies": conda},
        "python_env.yaml": {
            "python": python,
            "build_dependencies": ["pip", "setuptools", "wheel"],
            "dependencies": ["-r requirements.txt"],
        },
    }
    for name, environment in environments.items():
        (folder / name).write_text(json.dumps(environment, indent=2))  # which is YAML too
    files = dict(zip(("conda", "virtualenv"), environments, strict=True))
    model.model_size_bytes = len(content)
    model.add_flavor("python_function", loader_module=LOADER, data=DATA, env=files, python_version=python)
    model.save(folder / "MLmodel")
