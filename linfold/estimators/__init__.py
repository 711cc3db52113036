"""scikit-learn shells over the core.

The public classes are in `least_squares`, `likelihood`, `scatter`, `fan_out` and `resampling`. Each states a recipe
and names the fitted attributes. `base` does the rest: `inputs` (for data frames, `tables`) turns the arguments into
rows, the core trains on them, and `outputs` predicts. `folds` serves the CV classes; `running` serves `partial_fit`.
"""
