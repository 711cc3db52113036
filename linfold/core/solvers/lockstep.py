"""Advances many descents together, so that one pass serves them all."""

from collections.abc import Callable, Sequence

import numpy as np

from linfold.core.problems import Problems
from linfold.core.rows import Rows
from linfold.core.solvers.descent import Answer, Descent
from linfold.core.summaries.derivatives import Derivatives, Design, Differentiator, Want
from linfold.core.types import Array, Floats


def differentiate(rows: Rows, design: Design, problems: Problems, thetas: Floats, wants: Array) -> Derivatives:
    summarize = Differentiator(design, problems, thetas.reshape(len(problems), -1, design.width), wants)
    return rows.holding(problems.used).fold(summarize, "hessian" if wants.any() else "gradient")


def run_in_lockstep(
    rows: Rows,
    design: Design,
    problems: Problems,
    descents: Sequence[Descent],
    most_passes: int,
    after_pass: Callable[[], None] = lambda: None,
) -> None:
    """Run each problem's descent to its end. One that has ended drops out of later passes."""
    runs = [descent.run() for descent in descents]
    probes = {index: next(run) for index, run in enumerate(runs)}
    for _ in range(most_passes):
        if not probes:
            break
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
