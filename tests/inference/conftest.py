import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="session")
def panel():
    """Workers in firms over years, whose errors share a part with each."""
    rng, n = np.random.default_rng(5), 3000
    worker, year = rng.integers(0, 300, n), rng.integers(0, 12, n)
    firm = np.where(rng.random(n) < 0.8, worker % 40, rng.integers(0, 40, n))
    frame = pd.DataFrame({"worker": worker, "firm": [f"f{at:02}" for at in firm], "year": 2000 + year})
    frame["x"] = rng.normal(size=n) + rng.normal(size=40)[firm] + rng.normal(size=12)[year]
    frame["z"] = 50 + rng.normal(size=n)
    frame["g"] = rng.choice(list("abcd"), n)
    frame["w"] = rng.uniform(0.5, 2, n)
    shared = 0.4 * (rng.normal(size=300)[worker] + rng.normal(size=40)[firm] + rng.normal(size=12)[year])
    linear = 0.3 * frame.x - 0.2 * (frame.z - 50) + 0.3 * (frame.g == "b") + shared
    frame["y"] = linear + rng.normal(size=n)
    frame["visits"] = rng.poisson(np.exp(linear))
    frame["chosen"] = (rng.random(n) < 1 / (1 + np.exp(-linear))).astype(int)
    frame["cost"] = rng.gamma(2, np.exp(linear))
    return frame
