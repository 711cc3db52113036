"""The objective, its optimality conditions and the causes of a refusal, from the textbook and none of linfold's code.

Predictors are summed in extended precision, and systems are solved by the SVD of the weighted rows.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.optimize import linprog, lsq_linear
from scipy.special import expit, log_softmax, ndtr, xlogy

EPSILON = np.finfo(float).eps
POWERS = {"gaussian": 0, "poisson": 1, "gamma": 2, "inverse-gaussian": 3}
LINKS = {  # the mean, one minus the mean, and the mean's derivative
    "identity": lambda eta: (eta, 1 - eta, np.ones_like(eta)),
    "log": lambda eta: (np.exp(eta), -np.expm1(eta), np.exp(eta)),
    "inverse": lambda eta: (1 / eta, 1 - 1 / eta, -1 / eta**2),
    "logit": lambda eta: (expit(eta), expit(-eta), expit(eta) * expit(-eta)),
    "probit": lambda eta: (ndtr(eta), ndtr(-eta), np.exp(-(eta**2) / 2) / np.sqrt(2 * np.pi)),
    "cloglog": lambda eta: (-np.expm1(-np.exp(eta)), np.exp(-np.exp(eta)), np.exp(eta - np.exp(eta))),
}


@dataclass
class Problem:
    """Only rows with weight are kept, and the weights add up to 1."""

    case: object
    x: np.ndarray
    """With a leading column of ones, or of zeros where there is no intercept."""
    y: np.ndarray
    weight: np.ndarray
    total_weight: float
    offset: np.ndarray
    alpha: float

    @staticmethod
    def of(case, design, weight, alpha):
        kept = weight > 0
        x = np.column_stack([np.full(len(design), float(case.intercept)), design])[kept]
        offset = np.zeros(len(weight)) if case.offset is None else case.offset
        return Problem(case, x, case.y[kept], weight[kept] / weight.sum(), weight.sum(), offset[kept], alpha)

    @cached_property
    def outputs(self):
        return int(self.case.y.max()) + 1 if self.case.has_classes and self.case.y.max() > 1 else 1

    @cached_property
    def penalties(self):
        """L1 and L2, for each coefficient. An absent level's coefficient only stands in for unseen ones."""
        strength = np.tile(self.alpha * np.r_[False, self.x[:, 1:].any(axis=0)], self.outputs)
        return strength * self.case.l1_ratio, strength * (1 - self.case.l1_ratio)

    @cached_property
    def bounds(self):
        family, link = self.case.family, self.case.link
        if family == "binomial":
            return {"log": (-np.inf, 0), "identity": (0, 1)}.get(link, (-np.inf, np.inf))
        return 0 if family != "gaussian" and link != "log" else -np.inf, np.inf

    def predictor(self, coef):
        return (self.x.astype(np.longdouble) @ coef.T).astype(float) + self.offset[:, None]

    def rounding(self, coef):
        """Of each row's predictor, were the coefficients the nearest float64 to the optimum."""
        return 4 * EPSILON * (np.abs(self.x) @ np.abs(coef).max(axis=0))

    def rows(self, eta):
        """Each row's half deviance, its slope (rows, outputs), and the root of its information (rows, outputs²)."""
        case, y = self.case, self.y
        if self.outputs > 1:
            logs, identity = log_softmax(eta, axis=1), np.eye(self.outputs)
            shares = np.exp(logs)
            gaps = identity * (shares @ (1 - identity))[:, None] - (1 - identity) * shares[:, None]  # e_k − p, exactly
            return -logs[np.arange(len(y)), y], -gaps[np.arange(len(y)), y], np.sqrt(shares)[:, :, None] * gaps
        mean, rest, slope = LINKS[case.link](eta[:, 0])
        if case.family == "binomial":
            variance, error = mean * rest, np.where(y == 1, -rest, mean - y)
            loss = xlogy(y, y) - xlogy(y, mean) + xlogy(1 - y, 1 - y) - xlogy(1 - y, rest)
        elif case.family == "negative-binomial":
            k = case.power
            variance, error = mean * (1 + k * mean), mean - y
            loss = xlogy(y, y) - xlogy(y, mean) - (y + 1 / k) * (np.log1p(k * y) - np.log1p(k * mean))
        else:
            p = POWERS.get(case.family, case.power)
            variance, error = mean**p, mean - y
            if p in (0, 1, 2):
                loss = [error**2 / 2, xlogy(y, y) - xlogy(y, mean) + error, np.log(mean / y) + y / mean - 1][p]
            else:
                cross = np.where(y > 0, y * mean ** (1 - p), 0)
                loss = y ** (2 - p) / ((1 - p) * (2 - p)) - cross / (1 - p) + mean ** (2 - p) / (2 - p)
        ratio = np.where(variance > 1e-300, slope / variance, 0)
        is_inside = (eta[:, 0] >= self.bounds[0]) & (eta[:, 0] <= self.bounds[1]) & ~np.isnan(loss)
        return np.where(is_inside, loss, np.inf), (ratio * error)[:, None], np.sqrt(ratio * slope)[:, None, None]

    def inside(self, coef):
        """The predictors, with those that only rounding puts on or past a bound moved just within it."""
        eta, rounding, (low, high) = self.predictor(coef), self.rounding(coef)[:, None] + 1e-300, self.bounds
        moved = np.clip(eta, low + rounding, high - rounding)
        return np.where(np.abs(moved - eta) <= 2 * rounding, moved, eta)

    def objective(self, coef):
        l1, l2 = self.penalties
        return self.weight @ self.rows(self.inside(coef))[0] + l1 @ np.abs(coef.ravel()) + l2 @ coef.ravel() ** 2 / 2

    @cached_property
    def scale(self):
        """Roughly the null model's loss, against which gaps are measured."""
        if self.case.family == "binomial":
            return 0.1
        mean = self.weight @ self.y if self.case.intercept or self.case.link != "identity" else 0
        mean = mean if self.case.family == "gaussian" else max(self.weight @ self.y, 1e-3)
        return (
            self.weight
            @ (self.y - mean) ** 2
            / (1 if self.case.family == "gaussian" else mean) ** (POWERS.get(self.case.family, 1))
        )

    def centred(self, curvature):
        """The columns about their mean under these weights, which changes only the intercept."""
        if not self.case.intercept or not curvature.sum() > 0:
            return self.x
        x = self.x - np.r_[0, self.x[np.argmax(curvature), 1:]]  # exact for a constant column
        return x - np.r_[0, curvature @ x[:, 1:] / curvature.sum()]

    def weighted_rows(self, coef):
        """The centred columns, the gradient of the smooth part in them, and a root of its information matrix."""
        _, slope, root = self.rows(self.inside(coef))
        x, (_, l2) = self.centred(self.weight * (root**2).sum(axis=(1, 2))), self.penalties
        gradient = ((self.weight[:, None] * slope).T.astype(np.longdouble) @ x).astype(float).ravel()
        rows = np.einsum("i,ikl,ij->iklj", np.sqrt(self.weight), root, x).reshape(-1, coef.size)
        return x, gradient + l2 * coef.ravel(), np.vstack([rows, np.diag(np.sqrt(l2))])

    def allowance(self, coef):
        """What rounding the coefficients to float64 may add to the objective."""
        _, slope, root = self.rows(self.inside(coef))
        rounding = self.rounding(coef)
        return self.weight @ (np.abs(slope).sum(axis=1) * rounding), self.weight @ (
            (root**2).sum(axis=(1, 2)) * rounding**2
        )

    def violation(self, coef):
        """Why `coef` is not the optimum, or None."""
        if not (np.isfinite(coef).all() and np.isfinite(self.objective(coef))):
            return "a mean is outside the family's range"
        eta, (low, high) = self.predictor(coef)[:, 0], self.bounds
        near = 1e-5 * np.abs(eta).max() + 1e-7
        sides = 1.0 * (eta - low < near) - (high - eta < near)
        is_edge = self.case.link == "identity" or (self.case.family, self.case.link) != ("gamma", "inverse")
        if sides.any() and is_edge and self.case.family != "gamma":
            return self._violation_at_edge(coef, sides)
        (l1, _), theta = self.penalties, coef.ravel()
        _, gradient, root = self.weighted_rows(coef)
        norms = np.linalg.norm(root, axis=0)
        active = ((theta != 0) | (l1 == 0)) & (norms > 0)
        slope = (gradient + l1 * np.sign(theta))[active] / norms[active]
        left, values, right = np.linalg.svd(root[:, active] / norms[active], full_matrices=False)
        is_kept = values > 1e-12 * values.max(initial=0)
        whitened = right[is_kept] @ slope / values[is_kept]
        allowed = 1e-10 * self.scale + 10 * self.allowance(coef)[1]
        if not self.alpha:
            allowed += 1e-6 * self.scale / len(self.y)  # what separated rows still have to gain
        if whitened @ whitened > allowed:
            return f"a Newton step would gain {whitened @ whitened / self.scale:.1e} of the null loss"
        if np.abs(slope - slope @ right[is_kept].T @ right[is_kept]).max(initial=0) > 1e-6 * np.sqrt(self.scale):
            return "the objective slopes where it has no curvature"
        # The zeros are judged after that step, which float64 may be too coarse to take.
        pull = np.abs(gradient - (left[:, is_kept] @ whitened) @ root) - l1
        rest = root - left[:, is_kept] @ (left[:, is_kept].T @ root)
        gains = np.maximum(pull - 1e-6 * l1, 0) ** 2 / (np.sum(rest**2, axis=0) + (1e-9 * norms) ** 2 + 1e-300)
        if (gain := gains[~active & (l1 > 0)].max(initial=0)) > allowed:
            return f"a coefficient at zero would gain {gain / self.scale:.1e} of the null loss"
        return None

    def _violation_at_edge(self, coef, sides):
        """The gradient must be a sum of the normals of the rows at a bound, and of the L1 penalty's subgradient."""
        (l1, l2), theta = self.penalties, coef.ravel()
        x, slope = self.centred(self.weight * (sides == 0)), self.rows(self.inside(coef))[1][:, 0]
        gradient = (self.weight * slope) @ x + l2 * theta + l1 * np.sign(theta)
        norms = np.sqrt(self.weight @ x**2) * np.sqrt(self.weight @ slope**2 + 1e-300) + l1 + 1e-300
        normals = (sides[:, None] * x / norms)[sides != 0]
        normals /= np.linalg.norm(normals, axis=1, keepdims=True) + 1e-300
        zeros = np.diag(l1 / norms)[(theta == 0) & (l1 > 0)]
        bounds = np.repeat([[0, -1], [np.inf, 1]], [len(normals), len(zeros)], axis=1)
        residual = lsq_linear(np.vstack([normals, zeros]).T, gradient / norms, bounds, method="bvls", tol=1e-14).fun
        size = np.abs(residual).max()
        return f"the KKT conditions at the edge fail by {size:.1e}" if size > 1e-4 else None

    def standard_errors(self, coef):
        """None unless the information matrix has full rank."""
        x, _, root = self.weighted_rows(coef)
        free = slice(1 - self.case.intercept, None)
        norms = np.linalg.norm(root[:, free], axis=0)
        _, values, right = np.linalg.svd(root[:, free] / np.maximum(norms, 1e-300), full_matrices=False)
        if not values[-1] > 1e-10 * values[0] or len(self.y) <= len(values):
            return None
        inverse_root = np.zeros((coef.size, len(values)))
        inverse_root[free] = right.T / values / norms[:, None]
        inverse_root[0] -= (self.x - x)[np.abs(self.x).sum(axis=1).argmin(), 1:] @ inverse_root[1:]
        dispersion = 1 / self.total_weight
        if self.case.family not in ("binomial", "poisson", "negative-binomial"):
            _, slope, information = self.rows(self.inside(coef))
            pearson = np.nan_to_num(slope[:, 0] / information[:, 0, 0]) ** 2
            dispersion = self.weight @ pearson / (len(self.y) - len(values))
        return np.sqrt(dispersion * np.sum(inverse_root**2, axis=1))

    @cached_property
    def _basis(self):
        """Orthonormal columns with the same span, and rows of unit length: neither changes any predictor's sign."""
        x = self.x - np.r_[0, np.median(self.x[:, 1:], axis=0)] * self.case.intercept
        typical = [np.median(np.abs(own[own != 0])) if own.any() else 1 for own in x.T]
        x = x / typical
        lengths = np.maximum(np.linalg.norm(x, axis=1), 1e-300)
        left, values, _ = np.linalg.svd(x / lengths[:, None], full_matrices=False)
        return left[:, values > 1e-12 * values[0]] * np.sqrt(len(x)), lengths

    def separated_rows(self):
        """By a linear programme: the (rows, outputs) means that some direction drives to their limit."""
        (basis, _), y = self._basis, self.y
        if self.outputs > 1:
            gaps = np.eye(self.outputs)[y][:, None] - np.eye(self.outputs)
            margins, can_move = np.einsum("ikl,ij->iklj", gaps, basis), gaps.any(axis=2)
        else:
            can_fall = (y <= 0) & (self.case.link != "identity")
            can_rise = (y >= 1) & (self.case.link in ("logit", "probit", "cloglog"))
            margins, can_move = np.where(can_rise, 1, -1)[:, None] * basis, (can_fall | can_rise)[:, None]
        margins, moving = margins.reshape(can_move.size, -1), can_move.ravel()
        separated = np.zeros(len(moving), bool)
        while (moving & ~separated).any():
            constraints = {"A_ub": -margins[moving], "b_ub": np.zeros(moving.sum())}
            constraints |= {"A_eq": margins[~moving], "b_eq": np.zeros((~moving).sum())}
            direction = linprog(-margins[moving & ~separated].sum(axis=0), **constraints, bounds=(-1, 1)).x
            if direction is None or not (found := (margins @ direction > 1e-6) & ~separated).any():
                break
            separated |= found
        return separated.reshape(can_move.shape)

    def is_completely_separated(self):
        """Every row is, or for a softmax one class is from all the others."""
        separated = self.separated_rows()
        if self.outputs == 1:
            return separated.all()
        against = (np.delete(separated[self.y == k], k, axis=1).all() for k in range(self.outputs))
        return any(is_apart and separated[self.y != k, k].all() for k, is_apart in enumerate(against))

    def is_feasible(self):
        """Whether some coefficients put every predictor well within the bounds."""
        (basis, lengths), (low, high) = self._basis, self.bounds
        sides = [(side, bound) for side, bound in ((-1, low), (1, high)) if np.isfinite(bound)]
        if not sides:
            return True
        rows = np.vstack([np.column_stack([side * basis, np.ones(len(basis))]) for side, _ in sides])
        limits = np.concatenate([side * (bound - self.offset) / lengths for side, bound in sides])
        bounds = [*[(-100, 100)] * basis.shape[1], (None, 1)]
        return -linprog(-np.eye(rows.shape[1])[-1], rows, limits, bounds=bounds).fun > 1e-6
