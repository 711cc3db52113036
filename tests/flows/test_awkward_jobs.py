"""Jobs on data whose optimum is hard to reach end, and say what they found."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm


@pytest.mark.parametrize(("events", "options"), [(0, {}), (1, {"cv": 5})])
def test_a_rare_level_without_claims_and_a_missing_value_code(train, tmp_path, events, options):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.normal(size=4000), "c": random.choice(list("bcdef"), 4000)})
    y = random.poisson(0.2 * np.exp(0.3 * frame.x))
    frame.loc[:39, "c"], y[:40], y[3] = "z", 0, events
    frame["age"] = np.where(random.random(4000) < 0.02, 9999999, random.integers(18, 80, 4000))
    frame.assign(y=y).to_parquet(tmp_path / "claims.parquet")
    result = train(tmp_path / "claims.parquet", target="y", family="poisson", test_size=0, **options)
    design = sm.add_constant(pd.get_dummies(frame, drop_first=True, dtype=float))
    assert result.coefficients["x"] == pytest.approx(sm.GLM(y, design, sm.families.Poisson()).fit().params.x, rel=1e-6)
    assert any("predicted perfectly by 'c=z'" in note for note in result.notes) == (not events)
    assert any("9999999 in 'age'" in note and "--na-values" in note for note in result.notes)
