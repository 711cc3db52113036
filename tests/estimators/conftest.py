from types import SimpleNamespace

import numpy as np
import pytest


@pytest.fixture(scope="session")
def data():
    """Correlated columns away from zero, with a target of each kind."""
    random = np.random.default_rng(0)
    X = random.normal(size=(400, 5)) @ (np.eye(5) + 0.3) + [1, -2, 0, 3, 0]
    signal = (X - X.mean(axis=0)) @ [1.0, -0.7, 0.4, 0.0, 0.0]
    y = 2 + signal + random.normal(size=400)
    other = X[:, 2] - X[:, 3] + random.normal(size=400)
    return SimpleNamespace(
        X=X,
        y=y,
        Y=np.column_stack([y, other]),
        two=np.where(y > 2.8, "yes", "no"),
        four=np.array([50, 10, 20, 7])[(y > 2.5) + 2 * (other > -2.5)],
        counts=random.poisson(np.exp(0.4 * signal)),
        weight=random.uniform(0.2, 3, 400),
        offset=random.normal(size=400) / 3,
    )


@pytest.fixture(scope="session")
def close():
    """Asserts equal shapes, and the largest error over the largest value."""

    def check(found, wanted, tolerance=1e-10):
        found, wanted = np.asarray(found, float), np.asarray(wanted, float)
        assert found.shape == wanted.shape
        assert np.abs(found - wanted).max() <= tolerance * np.abs(wanted).max()

    return check
