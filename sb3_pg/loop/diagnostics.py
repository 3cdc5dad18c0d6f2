"""Detects common training failures, and reports each one once."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from sb3_pg.collection.collector import Collector
from sb3_pg.distributions.gaussian import Gaussian
from sb3_pg.distributions.softmax import Softmax
from sb3_pg.estimators.outliers import clip_outliers
from sb3_pg.policies.actions import BoxActions

#: The first check records the initial returns. Detection starts at the second, and then the interval doubles.
_FIRST_CHECK_STEP, _SECOND_CHECK_STEP = 2000, 8000
#: A failure is reported when this many consecutive checks detect it.
_MIN_CONSECUTIVE_DETECTIONS = 3
#: A softmax has collapsed if one action exceeds this probability in every state, and a Gaussian if σ is below this.
_COLLAPSED_PROBABILITY, _COLLAPSED_STD = 0.999, 1e-3
_MIN_EXPLAINED_VARIANCE = 0.01
#: An episode's return is clipped to this many widths outside the confirmed range of the recent returns.
_RETURN_MARGIN = 3.0


class LearningWarning(UserWarning):
    """Warns of a training failure: saturated actions, a collapsed policy, or an underfitted critic."""


class TrainingDiagnostics:
    """Checks for training failures at increasing intervals of the collector's ``actor_step_count``."""

    def __init__(self, actor_step_count: int):
        self.start_step = self.last_check_step = actor_step_count
        self.next_check_step = actor_step_count + _FIRST_CHECK_STEP
        #: The mean return above which the policy counts as improved over the first episodes.
        self.improvement_threshold: float | None = None
        self.detection_counts: Counter[str] = Counter()
        self.reported_failures: set[str] = set()

    def is_check_due(self, actor_step_count: int, is_last_step: bool) -> bool:
        """Return whether to call ``run_checks`` now.

        :param is_last_step: Whether ``learn`` is about to return, in which case a check may run early.
        """
        return actor_step_count >= self.next_check_step or (
            is_last_step and actor_step_count >= self.last_check_step + _SECOND_CHECK_STEP
        )

    def run_checks(self, collector: Collector, returns: Sequence[float]) -> list[str]:
        """Return a message for each failure that is confirmed for the first time.

        :param returns: The returns of the most recent episodes.
        """
        step_count, self.last_check_step = collector.actor_step_count - self.start_step, collector.actor_step_count
        self.next_check_step = self.start_step + max(_SECOND_CHECK_STEP, 2 * step_count)
        if len(returns):
            returns = clip_outliers(np.array(returns)[:, None], np.zeros(1), _RETURN_MARGIN)[0].ravel().tolist()
        if self.improvement_threshold is None and len(returns):
            self.improvement_threshold = float(np.mean(returns) + np.std(returns) / 2)
        if step_count < _SECOND_CHECK_STEP:
            return []
        is_stalled = (
            self.improvement_threshold is not None
            and len(returns) > 0
            and bool(np.mean(returns) <= self.improvement_threshold)
        )
        failure_messages = {
            "action_saturation": _detect_action_saturation(collector),
            "policy_collapse": _detect_policy_collapse(collector, is_stalled),
            "critic_underfit": _detect_critic_underfit(collector, is_stalled),
        }
        new_messages = []
        for name, message in failure_messages.items():
            self.detection_counts[name] = self.detection_counts[name] + 1 if message else 0
            is_confirmed = self.detection_counts[name] >= _MIN_CONSECUTIVE_DETECTIONS
            if message and is_confirmed and name not in self.reported_failures:
                self.reported_failures.add(name)
                new_messages.append(message)
        return new_messages


def _detect_action_saturation(collector: Collector) -> str | None:
    actor_outputs = collector.sampler.outputs.get_recent_outputs()
    for key, codec, _, outputs in collector.codec.parts:
        if not isinstance(codec, BoxActions) or not len(actor_outputs):
            continue
        for action_index in np.flatnonzero(codec.low < codec.high):
            column = actor_outputs[:, outputs.start + action_index]
            at_low, at_high = (column <= codec.low[action_index]).all(), (column >= codec.high[action_index]).all()
            if at_low or at_high:
                side, bounds = ("lower", codec.env_low) if at_low else ("upper", codec.env_high)
                name = f"action {action_index}" + ("" if key is None else f" of part {key!r}")
                return (
                    f"{name} is saturated at its {side} bound, {bounds[action_index]:g}, for all recent observations. "
                    "Unless that action is optimal, retrain with a lower learning_rate or a higher gamma."
                )
    return None


def _detect_policy_collapse(collector: Collector, is_stalled: bool) -> str | None:
    actor_outputs = collector.sampler.outputs.get_recent_outputs()
    if not len(actor_outputs):
        return None
    factors, is_collapsed = collector.sampler.distribution.split_outputs(actor_outputs), True
    for factor, y in factors:
        if isinstance(factor, Softmax):
            is_dominant = factor.compute_log_probs(y) > np.log(_COLLAPSED_PROBABILITY)
            is_deterministic = bool((is_dominant.sum(axis=1) == factor.width).all())
            if is_deterministic and (is_dominant == is_dominant[0]).all():
                noun = "action" if len(factors) == 1 else "discrete action"
                return (
                    f"the policy has collapsed to one {noun} for all recent observations. Unless that action is "
                    "optimal, retrain with a lower learning_rate or a higher ent_coef."
                )
            is_collapsed &= is_deterministic
        else:
            is_collapsed &= isinstance(factor, Gaussian) and bool(
                (factor.get_log_std(y) < np.log(_COLLAPSED_STD)).all()
            )
    if is_collapsed and is_stalled:
        return (
            "the policy has collapsed: it no longer explores, and the mean return has not improved. "
            "Retrain with a lower learning_rate or a higher ent_coef."
        )
    return None


def _detect_critic_underfit(collector: Collector, is_stalled: bool) -> str | None:
    if is_stalled and collector.get_explained_variance() < _MIN_EXPLAINED_VARIANCE:
        return (
            f"the critic's explained variance is below {_MIN_EXPLAINED_VARIANCE}, and the mean return has not "
            "improved. The task may be partially observable (History adds past observations), or the critic may "
            "need another critic_learning_rate or other features."
        )
    return None
