"""Exact linear models on data of any size."""

import lazy_loader

__version__ = "0.1.0"

# Names load on first use, so that `linfold --help` is quick and estimators never import Prefect or MLflow.
# The stub that editors and type checkers read is the one list of them.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
