"""Operations on concatenated episodes. Every array has shape (steps,)."""

import math

import numpy as np

from sb3_pg.jit import BoolVector, Floats, Indices, function


@function
def compute_discounts(gamma: float, times: Indices) -> Floats:
    """Return γᵗ for each step, where ``times`` holds its index t within its episode."""
    result = np.empty(len(times))
    for row in range(len(times)):
        # A batch of n_steps may start in mid-episode.
        follows_previous_row = row > 0 and times[row] == times[row - 1] + 1
        result[row] = gamma * result[row - 1] if follows_previous_row else gamma ** float(times[row])
    return result


@function
def broadcast_episode_start(values: Floats, times: Indices) -> Floats:
    """Return, for each step, the entry of ``values`` at the first step of its episode."""
    result = np.empty(len(values))
    for row in range(len(values)):
        result[row] = values[row - times[row]]
    return result


@function
def broadcast_episode_end(values: Floats, ends: BoolVector) -> Floats:
    """Return, for each step, the entry of ``values`` at the last step of its episode."""
    result = np.empty(len(values))
    for row in range(len(values) - 1, -1, -1):
        result[row] = values[row] if ends[row] else result[row + 1]
    return result


@function
def write_ratios(log_pi: Floats, log_b: Floats, times: Indices, ratios: Floats) -> None:
    """Write to ``ratios`` the product of π/b from the start of the episode to each step."""
    log_ratio = 0.0
    for row in range(len(log_pi)):
        log_ratio = log_pi[row] - log_b[row] + (log_ratio if times[row] else 0.0)
        ratios[row] = math.exp(log_ratio)


@function
def compute_explained_variance(estimates: Floats, targets: Floats) -> float:
    """Return 1 − Var(target − estimate) / Var(target), or NaN if the targets are constant."""
    error_sum = target_sum = error_square_sum = target_square_sum = 0.0
    for row in range(len(targets)):
        shifted, difference = targets[row] - targets[0], targets[row] - estimates[row]
        error_sum, error_square_sum = error_sum + difference, error_square_sum + difference * difference
        target_sum, target_square_sum = target_sum + shifted, target_square_sum + shifted * shifted
    target_variation = target_square_sum - target_sum * target_sum / len(targets)
    return (
        1 - (error_square_sum - error_sum * error_sum / len(targets)) / target_variation
        if target_variation > 0
        else math.nan
    )
