"""Small real data sets that scikit-learn ships, for a first run: `sample:digits` and so on."""

import pyarrow as pa

from linfold.errors import InputError

PREFIX = "sample:"

_LOADERS_AND_TARGETS = {
    "cancer": ("load_breast_cancer", "diagnosis"),
    "diabetes": ("load_diabetes", "progression"),
    "digits": ("load_digits", "digit"),
    "iris": ("load_iris", "species"),
    "wine": ("load_wine", "cultivar"),
}


def load_sample(name: str) -> tuple[pa.Table, str]:
    """The table and the name of its target."""
    if name.removeprefix(PREFIX) not in _LOADERS_AND_TARGETS:
        choices = ", ".join(PREFIX + choice for choice in _LOADERS_AND_TARGETS)
        raise InputError(f"There is no {name}. Choose one of {choices}.")
    from sklearn import datasets

    loader, target = _LOADERS_AND_TARGETS[name.removeprefix(PREFIX)]
    data = getattr(datasets, loader)()
    labels = data.target_names[data.target] if "target_names" in data else data.target
    return pa.table([*data.data.T, labels], [*map(str, data.feature_names), target]), target
