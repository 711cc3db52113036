"""A model as a table for people: every slope, level, band and knot with its effect on the linear predictor."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from linfold.core.prediction.model import Model
from linfold.core.prediction.rules import Anomaly, MultiLabel, Regression
from linfold.errors import InputError

MOST_CELLS = 20_000_000
_PLAIN_NUMBER = r"0|(?=.{1,15}$)(?:[1-9]\d*|(?:0|[1-9]\d*)\.\d*[1-9])"
_CONVERTED = (
    r"(?is)\s*[=+\-@'#].*|[\s($£€.]*\d.*|true|false|(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)\w*\W*\d.*"
)
"""What a spreadsheet would run, or turn into a number, a date or a truth value."""

type Line = tuple[str, Sequence[str | float], Sequence[Any]]
"""A term, its level in each of its factors, and a value for each linear predictor."""


def to_rating_table(model: Model) -> bytes:
    predictor, terms = model.predictor, model.design.terms
    if isinstance(predictor.rule, Anomaly):
        raise InputError("A rating table cannot express an anomaly score, which is no sum of effects. Use SQL or ONNX.")
    if predictor.coef.size > MOST_CELLS:
        raise InputError(f"The rating table would have {predictor.coef.size:,} effects; the limit is {MOST_CELLS:,}.")
    effects: list[Line] = [("(intercept)", (), predictor.intercept.tolist())]
    for term, slots in zip(terms, model.design.slots, strict=True):
        axes, coef = term.rating_axes(), predictor.coef[slots].reshape(*term.shape, -1)
        for cell in product(*axes):
            effects.append((term.name, [level for level, _ in cell], coef[tuple(at for _, at in cell)].tolist()))
    depth, names = max(1, *(len(levels) for _, levels, _ in effects)), predictor.predictor_names
    header = ["term", "level", *(f"level_{at + 1}" for at in range(1, depth))]
    header += [f"effect_{name}" for name in names] if len(names) > 1 else ["effect"]
    if len(names) == 1 and getattr(predictor.rule, "link", None) in ("log", "logit"):
        header.append("factor")
        with np.errstate(over="ignore"):
            effects = [(term, levels, [*effect, float(np.exp(effect[0]))]) for term, levels, effect in effects]
    writer = csv.writer(text := io.StringIO(), lineterminator="\n", quoting=csv.QUOTE_STRINGS)
    writer.writerow([*header, "value"])
    for term_name, levels, values in effects:
        writer.writerow(map(_as_text, _padded([*_padded([term_name, *levels], 1 + depth), *values], len(header) + 1)))
    for fact, levels, values in _facts(model):
        is_each = len(values) > 1
        cells = [*_padded([fact, *levels], 1 + depth if is_each else len(header)), *values]
        writer.writerow(map(_as_text, _padded(cells, len(header) + 1)))
    # Without a byte order mark, Excel reads accents in the machine's legacy encoding.
    return text.getvalue().encode("utf-8" if text.getvalue().isascii() else "utf-8-sig")


def _facts(model: Model) -> Iterator[Line]:
    """What else it takes to get from a row to its prediction."""
    encoder, predictor, rule = model.encoder, model.predictor, model.predictor.rule
    for column in dict.fromkeys([*encoder.numbers, *encoder.operands]):
        yield from ((f"(rank of {column.name})", [level], [rank]) for rank, level in enumerate(column.order))
        if column.is_time:
            yield f"(unit of {column.name})", (), ["days since 1970-01-01"]
    yield from (
        (f"(fill of {name})", (), [fill]) for name, fill in model.design.fills.items() if encoder.missing != "error"
    )
    for role, name in (("offset", encoder.offset), ("exposure", encoder.exposure)):
        if name and role not in predictor.ignored:
            yield f"({'log offset' if role == 'exposure' and not predictor.is_rate else role})", (), [name]
    if isinstance(rule, Regression):
        yield "(link)", (), [rule.link]
        if rule.smearing is not None:
            yield "(smearing)", (), np.ravel(rule.smearing).tolist()
    elif isinstance(rule, MultiLabel):
        yield "(link)", (), ["logit"]
        yield "(threshold)", (), rule.threshold or [0.5] * len(predictor.intercept)
    elif not isinstance(rule, Anomaly):
        classes = list(map(str, model.design.classes))
        yield "(link)", (), ["softmax" if rule.code is None and rule.link else rule.link or "none"]
        if rule.code is not None and rule.is_binary:
            yield "(positive class)", (), [classes[int(rule.code[1, 0] > 0)]]
        if rule.threshold is not None:
            yield "(threshold)", (), [rule.threshold]
        elif rule.bias is not None:
            yield "(decision bias)", (), rule.bias.tolist()
        if predictor.code is not None:
            yield "(decoding)", (), [rule.decoding]
            yield from (("(code)", [name], word) for name, word in zip(classes, predictor.code.tolist(), strict=True))
        for (true, predicted), cost in np.ndenumerate(np.empty((0, 0)) if rule.costs is None else rule.costs):
            yield f"(cost of predicting {classes[predicted]})", [classes[true]], [float(cost)]


def _padded(cells: list[Any], length: int) -> list[Any]:
    return cells + [None] * (length - len(cells))


def _as_text(cell: Any) -> Any:
    """An apostrophe is a spreadsheet's mark for "this is text"."""
    is_at_risk = isinstance(cell, str) and re.fullmatch(_CONVERTED, cell) and not re.fullmatch(_PLAIN_NUMBER, cell)
    return f"'{cell}" if is_at_risk else cell
