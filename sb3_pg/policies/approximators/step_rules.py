"""Step rules that need torch. They implement the ``StepRule`` interface, and their owner runs as Python."""

import math

import numpy as np
import torch as th

from sb3_pg.approximators import GradientBuffer
from sb3_pg.optimizers.step_rules import StepRule
from sb3_pg.policies.approximators.base import ModuleApproximator


class DeviceStep:
    """A step rule for weights on a GPU. It updates their host copy, and then copies that to the device."""

    native = False

    def __init__(self, rule: StepRule, approximator: ModuleApproximator):
        self.rule, self.approximator = rule, approximator
        self.state_dict, self.load_state_dict = rule.state_dict, rule.load_state_dict
        self.state_vectors = rule.state_vectors

    def apply(self, direction: GradientBuffer, weight: float, rate: float) -> float:
        step_norm = self.rule.apply(direction, weight, rate)
        self.approximator.commit_weights()
        return step_norm


class OptimizerStep:
    """Applies a torch optimizer to one network. Other networks have no gradient then, so the optimizer skips them."""

    native = False

    def __init__(
        self, name: str, approximator: ModuleApproximator, optimizer: th.optim.Optimizer, max_norm: float | None
    ):
        self.approximator, self.optimizer, self.max_norm = approximator, optimizer, max_norm or math.inf
        network_parameters, groups = set(approximator.module.parameters()), optimizer.param_groups
        self.group_indices = [
            index for index, group in enumerate(groups) if network_parameters.intersection(group["params"])
        ]
        if not set(approximator.parameters) <= {
            parameter for index in self.group_indices for parameter in groups[index]["params"]
        }:
            raise ValueError(f"policy.optimizer does not hold all of the {name}'s parameters")

    def apply(self, direction: GradientBuffer, weight: float, rate: float) -> float:
        approximator, gradient = self.approximator, direction.data[0] * float(weight * direction.factors[0])
        norm, previous_weights = float(np.linalg.norm(gradient)), approximator.get_weights().copy()
        if not math.isfinite(norm):
            return math.nan
        loss_gradient = th.from_numpy(gradient * -(self.max_norm / norm if norm > self.max_norm else 1.0))
        self.optimizer.zero_grad()
        for parameter, flat_gradient in zip(
            approximator.parameters,
            loss_gradient.split([parameter.numel() for parameter in approximator.parameters]),
            strict=False,
        ):
            parameter.grad = flat_gradient.view(parameter.shape).to(parameter.device)
        for index in self.group_indices:
            self.optimizer.param_groups[index]["lr"] = rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        step_norm = float(np.linalg.norm(approximator.get_weights() - previous_weights))
        if not math.isfinite(step_norm):
            approximator.assign_weights(previous_weights)
            return math.nan
        return step_norm

    def state_dict(self) -> dict[str, np.ndarray]:
        return {}  # SB3 saves the optimizer's state.

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        pass
