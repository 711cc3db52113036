"""Advances many solvers together, so that one pass serves them all."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from linfold.core.block import Block
from linfold.core.data.problems import Problems
from linfold.core.data.rows import Rows
from linfold.core.engine.keyed import Keyed
from linfold.core.optimize.iteration import Answer, Passes, Probe
from linfold.core.summaries.derivatives import Derivatives, Differentiator, HessianStructure, Want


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
    groups: dict[HessianStructure, list[int]] = {}
    for index, probe in enumerate(probes):
        groups.setdefault(probe.structure, []).append(index)
    wants, differentiators = np.array([probe.want for probe in probes]), []
    for structure, group in groups.items():
        thetas = np.array([probes[index].theta for index in group]).reshape(len(group), -1, structure.width)
        differentiators.append(Differentiator(structure, problems[group], thetas, wants[group]))
    purpose = "hessian" if wants.any() else "gradient"
    summary = rows.holding(problems.used).fold(partial(_summarize, differentiators), purpose)
    answers: dict[int, Answer] = {}
    for (structure, group), derivatives in zip(groups.items(), summary.values(), strict=True):
        answers |= zip(group, _answers(structure, derivatives, wants[group].tolist()), strict=True)
    return [answers[index] for index in range(len(probes))]


def _summarize(differentiators: list[Differentiator], block: Block) -> Keyed[int, Derivatives]:
    return Keyed(enumerate(differentiator(block) for differentiator in differentiators))


def _answers(structure: HessianStructure, derivatives: Derivatives, wants: list[Want]) -> Iterator[Answer]:
    taken = 0
    for want, loss, gradient in zip(wants, derivatives.value, derivatives.gradient, strict=True):
        grams = None
        if want != Want.NONE:
            grams, taken = derivatives.curvature[taken : taken + structure.grams], taken + structure.grams
        yield Answer(float(loss), gradient.ravel(), grams)
