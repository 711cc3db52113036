"""Advances many solvers together, so that one pass serves them all."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from linfold.core.block import Block
from linfold.core.problems import Problems
from linfold.core.rows import Rows
from linfold.core.solvers.iteration import Answer, Passes, Probe
from linfold.core.summaries.derivatives import Derivatives, Design, Differentiator, Want
from linfold.core.summaries.keyed import Keyed


def run_in_lockstep(
    rows: Rows,
    problems: Problems,
    solvers: Sequence[Passes[None]],
    most_passes: int,
    after_pass: Callable[[], None] = lambda: None,
) -> None:
    """One that has ended drops out of later passes."""
    probes = {index: next(solver) for index, solver in enumerate(solvers)}
    for _ in range(most_passes):
        if not probes:
            return
        active = list(probes)
        for index, answer in zip(active, differentiate(rows, problems[active], list(probes.values())), strict=True):
            try:
                probes[index] = solvers[index].send(answer)
            except StopIteration:
                del probes[index]
        after_pass()


def differentiate(rows: Rows, problems: Problems, probes: Sequence[Probe]) -> list[Answer]:
    """One pass, with a probe for each problem. Those of one design share their products too."""
    groups: dict[Design, list[int]] = {}
    for index, probe in enumerate(probes):
        groups.setdefault(probe.design, []).append(index)
    wants, differentiators = np.array([probe.want for probe in probes]), []
    for design, group in groups.items():
        thetas = np.array([probes[index].theta for index in group]).reshape(len(group), -1, design.width)
        differentiators.append(Differentiator(design, problems[group], thetas, wants[group]))
    purpose = "hessian" if wants.any() else "gradient"
    summary = rows.holding(problems.used).fold(partial(_summarize, differentiators), purpose)
    answers: dict[int, Answer] = {}
    for (design, group), derivatives in zip(groups.items(), summary.values(), strict=True):
        answers |= zip(group, _answers(design, derivatives, wants[group].tolist()), strict=True)
    return [answers[index] for index in range(len(probes))]


def _summarize(differentiators: list[Differentiator], block: Block) -> Keyed[int, Derivatives]:
    return Keyed(enumerate(differentiator(block) for differentiator in differentiators))


def _answers(design: Design, derivatives: Derivatives, wants: list[Want]) -> Iterator[Answer]:
    taken = 0
    for want, loss, gradient in zip(wants, derivatives.value, derivatives.gradient, strict=True):
        grams = None
        if want != Want.NONE:
            grams, taken = derivatives.curvature[taken : taken + design.grams], taken + design.grams
        yield Answer(float(loss), gradient.ravel(), grams)
