"""Compute interquartile means, win probabilities and their confidence intervals."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, stats

#: With fewer runs there is no interval.
MIN_INTERVAL_RUNS = 5
#: With fewer runs the report warns that the intervals are approximate.
RECOMMENDED_RUNS = 10
RESAMPLE_COUNT = 5000


def compute_iqm(scores: ArrayLike, axis: int = 0) -> np.ndarray:
    """Compute the interquartile mean along ``axis``, trimming ``n // 4`` scores from each end."""
    return stats.trim_mean(scores, 0.25, axis=axis)


def compute_iqm_interval(scores: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """
    Compute a 95% percentile bootstrap interval of the IQM, or NaN with fewer than ``MIN_INTERVAL_RUNS`` runs.

    The 2.5% and 97.5% percentiles undercover for small samples, because they correspond to 1.96 standard errors instead
    of Student's t. The percentiles are therefore those of t standard errors in a normal distribution.

    :param scores: Shape ``(n_runs,)`` or ``(n_runs, n_columns)``
    :return: The lower and upper bounds, each of shape ``scores.shape[1:]``
    """
    scores = np.sort(scores, axis=0)
    n = len(scores)
    if n < MIN_INTERVAL_RUNS:
        return np.full(scores.shape[1:], np.nan), np.full(scores.shape[1:], np.nan)
    tail_probability = stats.norm.sf(stats.t.ppf(0.975, n - 1))
    low, high = np.quantile(
        _compute_resample_weights(n) @ scores / (n - 2 * (n // 4)), [tail_probability, 1 - tail_probability], axis=0
    )
    return low, high


@lru_cache(maxsize=2)
def _compute_resample_weights(n: int) -> np.ndarray:
    """Count each of ``n`` sorted scores in the middle half of each resample. Shape: ``(RESAMPLE_COUNT, n)``."""
    # Sorted draws from sorted scores are sorted resamples, so one set of draws trims every column.
    draws = np.sort(np.random.default_rng(0).integers(n, size=(RESAMPLE_COUNT, n)))[:, n // 4 : n - n // 4]
    weights = np.zeros((RESAMPLE_COUNT, n))
    np.add.at(weights, (np.arange(RESAMPLE_COUNT)[:, None], draws), 1)
    return weights


def estimate_exceedance_probability(scores: ArrayLike, level: float) -> tuple[float, float, float]:
    """Return the probability that a score exceeds ``level``, with ties as 0.5, and Wilson's 95% bounds."""
    wins = (np.sign(np.subtract(scores, level)) + 1) / 2
    n, estimate = len(wins), float(wins.mean())
    if n < MIN_INTERVAL_RUNS:
        return estimate, math.nan, math.nan
    # A tie can leave half a win, which is rounded outward.
    low = stats.binomtest(math.floor(wins.sum()), n).proportion_ci(method="wilson").low
    high = stats.binomtest(math.ceil(wins.sum()), n).proportion_ci(method="wilson").high
    return estimate, float(low), float(high)


def estimate_win_probability(scores: ArrayLike, other_scores: ArrayLike) -> tuple[float, float, float]:
    """
    Return the probability that one of ``scores`` exceeds one of ``other_scores``, with ties as 0.5, and 95% bounds.

    A bootstrap would give [1, 1] whenever every run wins. This is a score interval: all p that are within 1.96
    standard errors of the estimate, with the variance that the Mann-Whitney statistic has at p.
    """
    wins = (np.sign(np.subtract.outer(scores, other_scores)) + 1) / 2
    (m, n), estimate = wins.shape, float(wins.mean())
    if min(m, n) < MIN_INTERVAL_RUNS:
        return estimate, math.nan, math.nan

    def compute_excess_distance(p: float) -> float:
        variance = p * (1 - p) * (1 + ((m + n) / 2 - 1) * ((1 - p) / (2 - p) + p / (1 + p))) / (m * n)
        return abs(p - estimate) - 1.96 * math.sqrt(variance)

    clipped_estimate = min(max(estimate, 1e-9), 1 - 1e-9)
    low = optimize.brentq(compute_excess_distance, 0, clipped_estimate) if estimate > 0 else 0.0
    high = optimize.brentq(compute_excess_distance, clipped_estimate, 1) if estimate < 1 else 1.0
    return estimate, low, high


def find_time_to_target(target: float, scores: ArrayLike, times: ArrayLike) -> float:
    """Return the earliest of ``times`` whose score is at least ``target``, or infinity."""
    return float(np.min(np.asarray(times, dtype=float)[np.asarray(scores) >= target], initial=math.inf))
