"""The variance and the bias of a model's gradient estimator."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sb3_pg import checks
from sb3_pg.algorithms import PolicyGradient
from sb3_pg.analysis.copying import copy_model
from sb3_pg.analysis.exact.problem import EnvLike, NoExactSolution
from sb3_pg.analysis.exact.solution import exact_solution
from sb3_pg.analysis.gradient_estimation.sampler import GradientSampler
from sb3_pg.generators import preserve_global_generators

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_DEFAULT_WARMUP_STEPS = 10_000
_METRIC_TITLES = {"variance": "Variance", "snr": "Signal-to-noise", "bias": "Relative bias", "cosine": "Cosine"}


class Estimate(NamedTuple):
    """A measured value and its standard error."""

    value: float
    error: float

    def __str__(self) -> str:
        return f"{self.value:.3g} ± {self.error:.2g}"


@dataclass(frozen=True)
class Estimator:
    """
    The statistics of one estimator ĝ of the gradient g.

    :param name: The arguments that were changed, or the algorithm's name.
    :param steps: Environment steps in one sample of ĝ.
    :param mean: The mean of ĝ, in the order of the trainable ``policy.actor.parameters()``.
    :param mean_error: The standard error of each of its entries.
    :param variance: E‖ĝ − Eĝ‖².
    :param snr: ‖Eĝ‖² over the variance.
    :param exact: g, or None if it cannot be computed. ``bias`` and ``cosine`` are then None too.
    :param bias: ‖Eĝ − g‖ / ‖g‖.
    :param cosine: The cosine of the angle between the mean and g.
    :param note: The objective that g is the gradient of, or the reason why g cannot be computed.
    """

    name: str
    steps: float
    mean: np.ndarray
    mean_error: np.ndarray
    variance: Estimate
    snr: Estimate
    exact: np.ndarray | None
    bias: Estimate | None
    cosine: Estimate | None
    note: str


class GradientReport(tuple[Estimator, ...]):
    """One ``Estimator`` for each variant. ``repr`` formats the report as a table."""

    def _get_metric_names(self) -> list[str]:
        return [name for name in _METRIC_TITLES if any(getattr(row, name) is not None for row in self)]

    def __repr__(self) -> str:
        metric_names = self._get_metric_names()
        lines = [["Estimator", "Steps", *(_METRIC_TITLES[name] for name in metric_names)]]
        lines += [
            [row.name, f"{row.steps:,.0f}", *(str(getattr(row, name) or "-") for name in metric_names)] for row in self
        ]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        table = ["  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in lines]
        notes = {row.note: [other.name for other in self if other.note == row.note] for row in self}
        footers = list(notes) if len(notes) == 1 else [f"{'; '.join(names)}: {note}" for note, names in notes.items()]
        return "\n".join([*table, *footers])

    def table(self) -> "pd.DataFrame":
        """Return the metrics as a data frame, with the standard error of each column ``x`` in ``x_error``."""
        import pandas as pd

        data = {"steps": [row.steps for row in self]}
        for name in self._get_metric_names():
            values, errors = zip(*(getattr(row, name) or (math.nan, math.nan) for row in self), strict=True)
            data[name], data[f"{name}_error"] = list(values), list(errors)
        return pd.DataFrame(data, index=[row.name for row in self])

    def plot(self, path: str | os.PathLike | None = None) -> "Figure":
        """
        Draw one panel for each metric, with error bars of two standard errors.

        :param path: The file to save the figure to. If None, no file is written.
        """
        from matplotlib.figure import Figure

        table, metric_names, rows = self.table(), self._get_metric_names(), np.arange(len(self))
        figure = Figure((2 + 2.4 * len(metric_names), 1.2 + 0.4 * len(self)), dpi=120, layout="constrained")
        panels = figure.subplots(1, len(metric_names), sharey=True)
        for panel, name in zip(panels, metric_names, strict=True):
            values = table[name].to_numpy()
            panel.errorbar(values, rows, xerr=2 * table[f"{name}_error"].to_numpy(), fmt="o", capsize=3)
            panel.set_title(_METRIC_TITLES[name])
            panel.grid(alpha=0.3)
            if name == "variance" and 0 < 20 * values.min() < values.max():
                panel.set_xscale("log")
            else:
                panel.axvline(1 if name == "cosine" else 0, color="gray", linewidth=1)
                panel.locator_params(axis="x", nbins=4)
        panels[0].set_yticks(rows, [row.name for row in self], parse_math=False)
        panels[0].set_ylim(len(self) - 0.5, -0.5)
        if path is not None:
            figure.savefig(path)
        return figure


def _compute_exact_gradient(model: PolicyGradient, average_reward: bool) -> tuple[np.ndarray | None, str]:
    """Return the exact gradient of the algorithm's objective and a description of it, or None and the reason.

    The objective of an algorithm that bootstraps has no time limit.
    """
    assert model.env is not None
    try:
        if average_reward:
            return exact_solution(model.policy, model.env, average_reward=True).gradient, "the average reward"
        objective = f"the return with gamma={model.gamma:g}"
        if model.gamma < 1 and (model.rollout_buffer is None or model.rollout_buffer.batch.bootstraps):
            solution = exact_solution(model.policy, model.env, model.gamma, math.inf)
            return solution.gradient, f"{objective} and no time limit"
        return exact_solution(model.policy, model.env, model.gamma).gradient, objective
    except NoExactSolution as error:
        return None, str(error)


def _compute_jackknife_error(values: np.ndarray) -> np.ndarray:
    """Return the standard error of a statistic, given one row of ``values`` for each omitted group."""
    return np.sqrt((len(values) - 1) * values.var(axis=0))


def _divide_silently(numerator: Any, denominator: Any) -> np.ndarray:
    """Divide elementwise, without a warning for x/0 or 0/0."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.divide(numerator, denominator)


def _summarize_samples(name: str, sampler: GradientSampler) -> Estimator:
    """Compute the statistics of the collected samples, with jackknife standard errors."""
    is_continuing = sampler.average_reward or (
        not sampler.uses_replay and int(np.count_nonzero(sampler.episode_counts)) < 2
    )
    exact, note = _compute_exact_gradient(sampler.model, is_continuing)
    note = f"No exact gradient: {note}." if exact is None else f"Compared with the exact gradient of {note}."

    def compute_jackknife_sums(groups: np.ndarray) -> np.ndarray:
        """Return the sum over all groups in row 0, and the sum without group i in row i + 1."""
        return groups.sum(0) - np.concatenate([np.zeros_like(groups[:1]), groups])

    counts = compute_jackknife_sums(sampler.sample_counts)
    divisors = compute_jackknife_sums(
        sampler.step_counts if is_continuing or sampler.uses_replay else sampler.episode_counts
    )
    means = compute_jackknife_sums(sampler.gradient_sums) / divisors[:, None]
    mean_error, squared_norms = _compute_jackknife_error(means[1:]), np.einsum("ij,ij->i", means, means)
    variances = (
        (compute_jackknife_sums(sampler.squared_norm_sums) * counts / divisors**2 - squared_norms).clip(min=0)
        * counts
        / (counts - 1)
    )
    # Sampling error adds this amount to the mean's squared norm, and to its squared distance from any vector.
    noise_power = mean_error @ mean_error
    signal_power = max(squared_norms[0] - noise_power, 0.0)
    with np.errstate(invalid="ignore"):
        snr = Estimate(
            float(_divide_silently(signal_power, variances[0])),
            float(_compute_jackknife_error(_divide_silently(squared_norms, variances)[1:])),
        )

    bias = cosine = None
    if not sampler.squared_norm_sums.any():  # With sparse rewards, standard errors of zero would be misleading.
        note = f"Every sample of {name} was zero: increase n_samples to observe a reward, or set warmup."
    elif exact is not None and exact.any():
        exact_norm = np.linalg.norm(exact)
        cosines = _divide_silently(means @ exact / exact_norm, np.sqrt(squared_norms))
        debiased_cosine = np.clip(_divide_silently(means[0] @ exact / exact_norm, math.sqrt(signal_power)), -1, 1)
        cosine = Estimate(
            float(cosines[0]), math.hypot(_compute_jackknife_error(cosines[1:]), debiased_cosine - cosines[0])
        )
        if not sampler.uses_replay:  # The norm of a minibatch gradient is not comparable to that of an episode's.
            distance = math.sqrt(max(np.square(means[0] - exact).sum() - noise_power, 0))
            bias = Estimate(float(distance / exact_norm), float(math.sqrt(noise_power) / exact_norm))
    variance = Estimate(float(variances[0]), float(_compute_jackknife_error(variances[1:])))
    steps = float(sampler.step_counts.sum() / counts[0])
    return Estimator(name, steps, means[0].copy(), mean_error, variance, snr, exact, bias, cosine, note)


def _get_vanilla_overrides(model: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return ``overrides`` with ``natural`` off and ``restraint`` defaulting to 0, to sample the vanilla gradient."""
    natural = overrides.get("natural", getattr(model, "natural", False))
    restraint_override = {"restraint": 0.0} if getattr(model, "restraint", 0) else {}
    return {**restraint_override, **overrides, **({"natural": False} if natural is True else {})}


def gradient_report(
    model: PolicyGradient,
    variants: Sequence[Mapping[str, Any]] | None = None,
    *,
    n_samples: int = 200,
    warmup: int | None = None,
    env: EnvLike | None = None,
    seed: int = 0,
) -> GradientReport:
    """
    Measure a model's gradient estimator at its current weights, using a copy of the model.

    A sample is one update of an algorithm that learns in batches, or the sum of an episode's updates.

    :param model: A model of any of the algorithms.
    :param variants: Changes to the model's arguments, one row each, such as ``[{"baseline": "none"}, {}]``.
    :param n_samples: Samples for each row.
    :param warmup: Steps for which the copy's critic trains first, with the actor frozen. By default 10,000
        if there are ``variants``, whose critics may be untrained, and otherwise 0.
    :param env: The environment to sample, or its id. By default a copy of the model's.
    :param seed: Seeds the copy and the environment.
    """
    n_samples = checks.whole(10)("n_samples", n_samples)
    warmup = (0 if variants is None else _DEFAULT_WARMUP_STEPS) if warmup is None else checks.whole(0)("warmup", warmup)
    variants = [{}] if variants is None else variants
    if not (isinstance(variants, Sequence) and variants and all(isinstance(item, Mapping) for item in variants)):
        raise ValueError(f"variants must be a list of dicts of arguments, like [{{'gamma': 0.9}}], got {variants!r}")
    rows = []
    with preserve_global_generators():
        # Create every copy first, so that an invalid argument raises before any sampling.
        model_copies = [
            copy_model(model, env, seed, _get_vanilla_overrides(model, overrides)) for overrides in variants
        ]
        for overrides in variants:
            model_copy = model_copies.pop(0)
            model_copy.set_random_seed(model_copy.seed)
            sampler = GradientSampler(model_copy, n_samples, warmup)
            sampler.collect_samples()
            name = ", ".join(f"{key}={getattr(value, '__name__', value)}" for key, value in overrides.items())
            rows.append(_summarize_samples(name or type(model).__name__, sampler))
    return GradientReport(rows)
