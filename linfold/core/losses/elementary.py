"""exp and log1p as plain arithmetic, so that loops over them vectorise. All are good to a few ulps.

NumPy's own are scalar on processors without AVX-512, and would be most of a logistic pass.
"""

from math import factorial

import numpy as np

from linfold.core.jit import inlined

_ROUNDER = 1.5 * 2.0**52 + 1023  # adding it rounds to an integer, and leaves a biased exponent in the low bits
_LOG2_HIGH, _LOG2_LOW = 0.6931471803691238, 1.9082149292705877e-10
_FRACTION_BITS, _ONE_BITS = (1 << 52) - 1, 1023 << 52
_EXP_SERIES = tuple(1 / factorial(n) for n in range(13, -1, -1))
_ATANH_SERIES = tuple(2 / (2 * n + 1) for n in range(9, -1, -1))


@inlined
def _polynomial(coefficients: tuple[float, ...], x: float) -> float:
    """Highest power first. Odd and even powers are separate chains, which the processor overlaps."""
    square, odd, even = x * x, coefficients[0], coefficients[1]
    for at in range(2, len(coefficients), 2):
        odd, even = odd * square + coefficients[at], even * square + coefficients[at + 1]
    return odd * x + even


@inlined
def exp_of_negative(x: float) -> float:
    """exp(x) for x ≤ 0, floored near 1e-150 so that products of results never become subnormal."""
    x = -345.0 if x < -345.0 else x
    shifted = x * 1.4426950408889634 + _ROUNDER
    doublings = shifted - _ROUNDER
    rest = (x - doublings * _LOG2_HIGH) - doublings * _LOG2_LOW
    series = _polynomial(_EXP_SERIES, rest)
    return series * np.int64(np.float64(shifted).view(np.int64) << 52).view(np.float64)


@inlined
def log1p_of_fraction(x: float) -> float:
    """log(1 + x) for 0 ≤ x ≤ 1, as 2 atanh(x / (2 + x)) with the upper range halved first."""
    halved = x > 0.4142135623730951
    ratio = (x - 1.0 if halved else x) / (x + 3.0 if halved else x + 2.0)
    return _polynomial(_ATANH_SERIES, ratio * ratio) * ratio + (0.6931471805599453 if halved else 0.0)


@inlined
def log1p_of_positive(x: float) -> float:
    """log(1 + x) for finite x ≥ 0, from the exponent and the fraction of 1 + x."""
    bits = np.float64(1.0 + x).view(np.int64)
    fraction = float(np.int64(bits & _FRACTION_BITS | _ONE_BITS).view(np.float64)) - 1.0
    doublings = float(np.int32(bits >> 52) - 1023)
    return log1p_of_fraction(x if x < 1 else fraction) + (0.0 if x < 1 else doublings * 0.6931471805599453)
