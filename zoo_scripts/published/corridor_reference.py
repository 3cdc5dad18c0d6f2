"""A reference implementation of the book's REINFORCE on the short corridor, independent of sb3_pg."""

import math

import numba
import numpy as np

TIME_LIMIT = 1000


@numba.njit
def _compute_right_probability(preference: float) -> float:
    return 1 / (1 + math.exp(-preference))


@numba.njit
def simulate_run(rate: float, baseline_rate: float, episode_count: int, rng: np.random.Generator) -> np.ndarray:
    """Simulate one run, and return the return of each episode. ``baseline_rate=0`` disables the baseline."""
    preference, baseline = math.log(0.05 / 0.95), 0.0  # preference = θ_right − θ_left
    returns, is_right_action = np.empty(episode_count), np.empty(TIME_LIMIT, np.bool_)
    for episode in range(episode_count):
        p, state, length = _compute_right_probability(preference), 0, 0
        while state < 3 and length < TIME_LIMIT:
            is_right_action[length] = rng.random() < p
            advances = is_right_action[length] != (state == 1)
            state = state + 1 if advances else max(state - 1, 0)
            length += 1
        returns[episode] = -length
        for t in range(length):
            delta = t - length - baseline  # δ = G − w
            baseline += baseline_rate * delta
            preference += (
                2 * rate * delta * (is_right_action[t] - _compute_right_probability(preference))
            )  # θ_left changes by −Δθ_right.
    return returns
