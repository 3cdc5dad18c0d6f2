"""A behaviour policy that the user supplies, for off-policy learning by importance sampling."""

from typing import Any

import numpy as np

from sb3_pg.collection.policy_interface import PolicyInterface
from sb3_pg.collection.step_data import VecStepData
from sb3_pg.distributions.softmax import MASKED_LOGIT
from sb3_pg.envs.spaces import split_parts


class BehaviorPolicy:
    """Converts b(·|s) to the actor's output space, so that the policy's distribution can sample and score it.

    :param spec: For discrete actions ``"uniform"`` or the probabilities; for a Box ``dict(mean=, std=)`` or
        ``(mean, std)`` in the environment's units; for a Tuple or Dict, one of those for each part; or a function of
        one observation that returns one of these.
    """

    def __init__(self, spec: Any, policy: PolicyInterface, step: VecStepData, output_size: int):
        self.spec, self.step, self.dtype = spec, step, step.dtype
        self.actions, self.observations = policy.actions, policy.observations
        #: The parameters of b, of shape (n_envs, outputs).
        self.y = np.zeros((len(step.obs), output_size), self.dtype)
        if not callable(spec):
            self.y[:] = self._parse_spec(spec)
            self._check_coverage(self.y, None)

    def _parse_spec(self, spec: Any) -> np.ndarray:
        """Validate one specification of b, and return it as actor outputs of shape (outputs,)."""
        actions = self.actions
        if actions.parts[0].key is None:
            return self._parse_part(spec, actions, "behavior_policy")
        try:
            part_specs = split_parts(actions.space, spec)
        except ValueError as error:
            raise ValueError(f"behavior_policy must specify each part of the action space. {error}") from None
        y = np.empty(self.y.shape[1], self.dtype)
        for part, part_spec in zip(actions.parts, part_specs, strict=True):
            name = f"behavior_policy[{part.key!r}]"
            y[actions.get_parameter_indices(part)] = self._parse_part(part_spec, part.codec, name)
        return y

    def _parse_part(self, spec: Any, actions: Any, name: str) -> np.ndarray:
        """Return the logits or [μ, log σ] that ``spec`` gives for the codec ``actions``. Errors call it ``name``."""
        try:
            if actions.box_width:
                mean, std = (spec["mean"], spec["std"]) if isinstance(spec, dict) else spec
                y = np.empty((2, actions.width))
                y[0], y[1] = np.ravel(mean), np.ravel(std)
                if np.isfinite(y).all() and y[1].min() > 0:
                    y[0], y[1] = (y[0] - actions.center) / actions.half_range, np.log(y[1] / actions.half_range)
                    return y.ravel().astype(self.dtype)
            elif isinstance(spec, str) and spec == "uniform":
                return np.zeros(actions.outputs, self.dtype)
            else:
                probabilities = np.asarray(spec, dtype=np.float64).reshape(actions.outputs)
                sums = np.add.reduceat(probabilities, np.cumsum(actions.sizes) - actions.sizes).tolist()
                if all(abs(total - 1) < 1e-4 for total in sums) and min(probabilities.tolist()) >= 0:
                    return np.array(
                        [
                            np.log(probability) if probability else MASKED_LOGIT
                            for probability in probabilities.tolist()
                        ],
                        self.dtype,
                    )
        except KeyError, TypeError, ValueError:
            pass
        if actions.box_width:
            raise ValueError(f"{name} must specify a finite mean and a positive std for each action, got {spec!r}")
        raise ValueError(f"{name} must specify {actions.outputs} probabilities that sum to 1, got {spec!r}")

    def _check_coverage(self, y: np.ndarray, masks: np.ndarray | None) -> None:
        """Raise ``ValueError`` if b assigns probability 0 to an action that ``masks`` allows."""
        is_impossible = y[:, : self.actions.mask_size] == self.dtype.type(MASKED_LOGIT)
        uncovered = is_impossible if masks is None else is_impossible & masks
        if uncovered.any():
            raise ValueError(
                "behavior_policy does not cover the policy: expected a positive probability for every allowed action, "
                f"got 0 at index {np.argwhere(uncovered)[0, -1]}"
            )

    def refresh_outputs(self) -> None:
        """Call the user's function on the current observations, and write the results to ``y``."""
        self.y[:] = [self._parse_spec(self.spec(self.observations.unflatten(row))) for row in self.step.obs]
        self._check_coverage(self.y, self.step.masks if self.step.uses_masks else None)


def compute_effective_sample_size(count: float, ratio_sum: float, square_sum: float) -> float:
    """Return (Σρ)² / (n Σρ²), the effective sample size of the importance ratios as a fraction of their count n."""
    return ratio_sum**2 / (count * square_sum) if square_sum else 0.0
