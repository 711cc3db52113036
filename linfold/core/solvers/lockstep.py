"""Advances many descents together, so that one pass serves them all."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from linfold.core.problems import Problems
from linfold.core.rows import Rows
from linfold.core.solvers.centring import alike_errors
from linfold.core.solvers.descent import Answer, Descent
from linfold.core.summaries.derivatives import Derivatives, Design, Differentiator, Want
from linfold.core.types import Array, Floats


def differentiate(rows: Rows, design: Design, problems: Problems, thetas: Floats, wants: Array) -> Derivatives:
    summarize = Differentiator(design, problems, thetas.reshape(len(problems), -1, design.width), wants)
    return rows.holding(problems.used).fold(summarize, "hessian" if wants.any() else "gradient")


def run_to_end(
    rows: Rows, problems: Problems, descents: list[Descent], most_passes: int, after_pass: Callable[[], None]
) -> None:
    """Replaces each of the `descents` that needs another centre by one that goes on from there."""
    waiting = [(list(range(len(descents))), most_passes)]
    for group, passes_left in waiting:
        passes_left -= run_in_lockstep(rows, problems[group], [descents[at] for at in group], passes_left, after_pass)
        errors = {at: error for at in group if (error := descents[at].off_centre) is not None}
        for moving in alike_errors(errors) if passes_left else ():
            design = descents[moving[0]].design
            design = replace(design, centre=design.centre + errors[moving[0]], needs_centring=True)
            for at in moving:
                descents[at] = descents[at].moved_to(design)
            waiting.append((moving, passes_left))


def run_in_lockstep(
    rows: Rows,
    problems: Problems,
    descents: Sequence[Descent],
    most_passes: int,
    after_pass: Callable[[], None] = lambda: None,
) -> int:
    """Run descents of one design, and count the passes. One that has ended drops out of later passes."""
    design, runs = descents[0].design, [descent.run() for descent in descents]
    probes = {index: next(run) for index, run in enumerate(runs)}
    for passes in range(most_passes):
        if not probes:
            return passes
        active = list(probes)
        wants = np.array([probe.want for probe in probes.values()])
        thetas = np.array([probe.theta for probe in probes.values()])
        derivatives = differentiate(rows, design, problems[active], thetas, wants)
        taken = 0
        for index, want, loss, gradient in zip(active, wants, derivatives.value, derivatives.gradient, strict=True):
            grams = None
            if want != Want.NONE:
                grams, taken = derivatives.curvature[taken : taken + design.grams], taken + design.grams
            try:
                probes[index] = runs[index].send(Answer(float(loss), gradient.ravel(), grams))
            except StopIteration:
                del probes[index]
        after_pass()
    return most_passes
