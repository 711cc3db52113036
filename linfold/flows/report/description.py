"""A model in a few lines, as `train` and `show` print it."""

from typing import TYPE_CHECKING

import numpy as np

from linfold.core.prediction.predictor import Predictor
from linfold.core.prediction.rules import Anomaly
from linfold.flows.report.model_cards import lists_intercept, main_slots, ratios, table_values, tabled_coefficients
from linfold.flows.results import Description

if TYPE_CHECKING:
    import pandas as pd

PRINTED_PREDICTORS = 6


def describe(predictor: Predictor, table: pd.DataFrame | None, most: int) -> Description:
    """With the `most` coefficients that have the largest effects, and their errors from any coefficient `table`."""
    design, is_anomaly = predictor.design, isinstance(predictor.rule, Anomaly)
    slots = np.sort(main_slots(predictor, most))
    places = np.r_[0, 1 + slots][int(not lists_intercept(predictor)) :]
    coef, names = tabled_coefficients(predictor, table)[places], predictor.predictor_names[: len(predictor.intercept)]
    columns = dict(zip(names[:PRINTED_PREDICTORS] if len(names) > 1 else ["coefficient"], coef.T, strict=False))
    if table is not None:
        columns["std error"], columns["p"] = table_values(predictor, table, ["std_err", "p_value"])[places].T
    if ratio := ratios(predictor):
        with np.errstate(over="ignore"):
            columns[ratio[0]] = np.exp(coef[:, 0]) if table is not None else ratio[1][places]
    rows = np.array(list(columns.values())).T.tolist()
    main = {
        term: {title: value for title, value in zip(columns, row, strict=True) if not np.isnan(value)}
        for term, row in zip((design.slot_names[at - 1] if at else "(intercept)" for at in places), rows, strict=True)
    }
    bases = zip(design.categorical, design.level_slots, strict=True)
    is_measured = ratio is not None if table is None else predictor.intercept.any()
    intercept, coefficients = predictor.named_coefficients() or (None, None)
    return Description(
        intercept=intercept,
        coefficients=coefficients,
        main_coefficients={} if is_anomaly else main,
        terms=int(predictor.is_listed.sum()),
        predictors=len(names),
        smooth_terms=predictor.smooth_terms,
        base_levels={
            term.name: term.levels[term.base_slot(predictor.feature_mean[span])]
            for term, span in bases
            if not is_anomaly and predictor.is_listed[span].any() and (is_measured or not _lists_all(predictor, span))
        },
        positive=str(design.classes[design.positive]) if len(design.classes) == 2 and not is_anomaly else None,
        threshold=predictor.rule.threshold,
    )


def _lists_all(predictor: Predictor, slots: slice) -> bool:
    """As a penalised fit does, in which only ratios and errors are against a base level."""
    return bool(predictor.is_listed[slots][predictor.feature_mean[slots] > 0].all())
