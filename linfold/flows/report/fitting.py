"""Cards on how a model was fitted: its classes, passes, penalty and code."""

from collections.abc import Iterator, Mapping

import numpy as np

from linfold.core.prediction.predictor import Predictor
from linfold.core.selection.metrics import ClassScores, Scores
from linfold.core.training import Fit, Path
from linfold.core.types import Array, Floats
from linfold.flows.report.chart import BLUE, GREY, ORANGE, PALETTE, Axis, Chart, colour
from linfold.flows.report.markup import Html, ReportTable, bar, card, joined, name, part_of, tag
from linfold.flows.report.scores import PARTS

SHOWN_CLASSES = 12
SHOWN_PATHS = 40
CODE_WORDS, CODE_COLUMNS, NARROW_CODE = 40, 400, 30


def balance_cards(fit: Fit) -> Iterator[Html]:
    classes, rebalanced, method = fit.predictor.design.classes, fit.plan.rebalanced, fit.recipe.rebalance.method
    if not classes:
        return
    counts = (
        {"rows": rebalanced.before} if method == "none" else {"before": rebalanced.before, "after": rebalanced.after}
    )
    most, by_size = max(sizes.max() for sizes in counts.values()), np.argsort(rebalanced.before, kind="stable")
    shown = np.union1d(by_size[: SHOWN_CLASSES // 2], by_size[-SHOWN_CLASSES // 2 :])
    inks = (GREY, BLUE)[-len(counts) :]
    body = [
        (
            name(classes[index]),
            joined(bar(sizes[index] / most, ink) for sizes, ink in zip(counts.values(), inks, strict=True)),
            *(sizes[index] for sizes in counts.values()),
        )
        for index in shown
    ]
    caption = "Training rows" + ("." if method == "none" else f" before and after resampling ({method}).")
    caption += part_of(len(shown), len(classes), "classes, the largest and the smallest")
    yield card("Class balance", caption, ReportTable(("class", "", *counts), body).html("terms"))


def fitting_cards(fit: Fit) -> Iterator[Html]:
    if len(losses := fit.losses) > 1:
        passes = np.arange(1, len(losses) + 1)
        chart = Chart(Axis("pass", 0, max(1.04 * len(losses), 5)), Axis.around("objective", losses))
        chart.line(passes, losses)
        chart.points(passes, losses)
        yield card("Loss per pass", "The mean loss plus the penalty, on the training rows.", chart.html())
    if (path := fit.path) is not None:
        # A logarithmic axis has no place for a penalty of 0.
        alphas = Axis.around("alpha", path.alphas, is_log=bool(path.alphas.all()))
        yield _validation_curve(path, alphas, fit.alpha)
        yield _penalty_path(path, alphas, fit.alpha, fit.predictor)


def _validation_curve(path: Path, alphas: Axis, chosen: float) -> Html:
    # An overfitted end may soar, and flatten the part where the choice is made.
    ceiling = max(1.1 * path.validation_loss[path.alphas.argmax()], 2 * np.nanmin(path.validation_loss))
    axis = Axis.around("half the mean deviance", [path.train_loss, *path.fold_losses])
    chart = Chart(alphas, axis.within(0, ceiling))
    for losses in path.fold_losses:
        chart.line(path.alphas, losses, "#f3d3b2", "each fold")
    chart.line(path.alphas, path.train_loss, BLUE, "training")
    chart.line(path.alphas, path.validation_loss, ORANGE, "validation")
    chart.guide(x=chosen)
    return card("Validation curve", f"The dashed line is the chosen penalty, {chosen:.4g}.", chart.html())


def _penalty_path(path: Path, alphas: Axis, chosen: float, predictor: Predictor) -> Html:
    is_vector, slots = path.coef.shape[2] == 1, np.flatnonzero(predictor.has_coefficient)
    coef = path.coef[:, :, 0] if is_vector else np.linalg.norm(path.coef, axis=2)
    effects = coef[:, slots] * np.sqrt(predictor.feature_variance[slots])
    # The chosen penalty decides which terms get the colours, and how far the axis reaches.
    at_choice = np.abs(effects[path.alphas == chosen][0])
    shown = np.lexsort([-np.abs(effects).max(axis=0), -at_choice])[:SHOWN_PATHS]
    reach, named = 3 * at_choice.max(initial=0), len(PALETTE) - 2
    chart = Chart(alphas, Axis.around("effect of one deviation", effects[:, shown]).within(-reach, reach))
    for index in shown[named:]:
        chart.line(path.alphas, effects[:, index], "#d5dae2")
    for rank, index in enumerate(shown[:named]):
        chart.line(path.alphas, effects[:, index], colour(rank), predictor.design.slot_names[slots[index]])
    chart.guide(x=chosen)
    caption = (
        "Each coefficient" if is_vector else "The norm of each term's coefficients"
    ) + ", per standard deviation."
    return card("Penalty path", caption + part_of(len(shown), len(slots), "terms"), chart.html())


def code_cards(predictor: Predictor, scores: Mapping[str, Scores]) -> Iterator[Html]:
    if predictor.code is None:
        return
    code = predictor.code[:CODE_WORDS, :CODE_COLUMNS]
    body = [
        (name(label), _strip({BLUE: word > 0, ORANGE: word < 0}))
        for label, word in zip(predictor.design.classes, code, strict=False)
    ]
    caption = "Each column is one binary fit: blue classes against orange ones."
    part = next((part for part in PARTS if part in scores), "")
    if isinstance(scored := scores.get(part), ClassScores) and scored.column_accuracy is not None:
        errors: Floats = 1 - scored.column_accuracy[:CODE_COLUMNS]
        body.append((name("(errors)"), _strip({GREY: errors / (errors.max() or 1)})))
        caption += f" Grey bars are its errors on {PARTS[part]}, up to {errors.max():.1%}."
    caption += part_of(len(code), len(predictor.code), "classes")
    caption += part_of(code.shape[1], predictor.code.shape[1], "columns")
    size = "full" if code.shape[1] > 3 * NARROW_CODE else "wide" if code.shape[1] > NARROW_CODE else ""
    yield card("Code matrix", caption, ReportTable((), body).html("terms code"), size)


def _strip(heights: Mapping[str, Array]) -> Html:
    """A row of bars in each colour."""
    bars = (
        tag("path", d="".join(f"M{at} 1v-{row[at]:.2g}h.9V1z" for at in np.flatnonzero(row)), fill=ink)
        for ink, row in heights.items()
    )
    width = max(map(len, heights.values()))
    return tag("svg", *bars, viewBox=f"0 0 {width} 1", preserveAspectRatio="none", class_="strip")
