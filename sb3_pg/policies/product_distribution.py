"""SB3's ``Distribution`` interface for a ``Tuple`` or ``Dict`` of independent actions."""

from typing import Any, NoReturn

import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import Distribution

from sb3_pg.envs.spaces import join_parts, split_parts


class ProductDistribution(Distribution):
    """Independent SB3 distributions. Actions and ``distribution`` have the structure of ``space``.

    :param factors: The distribution of each part, in the order of ``space``.
    """

    def __init__(self, space: spaces.Space, factors: list[Any]):
        super().__init__()
        self.space, self.factors = space, factors
        self.distribution = join_parts(space, [factor.distribution for factor in factors])

    def log_prob(self, actions: Any) -> th.Tensor:
        pairs = zip(self.factors, split_parts(self.space, actions), strict=True)
        return th.stack([factor.log_prob(action) for factor, action in pairs]).sum(dim=0)

    def entropy(self) -> th.Tensor:
        return th.stack([factor.entropy() for factor in self.factors]).sum(dim=0)

    def sample(self) -> Any:
        return join_parts(self.space, [factor.sample() for factor in self.factors])

    def mode(self) -> Any:
        return join_parts(self.space, [factor.mode() for factor in self.factors])

    def _reject_parameters(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("A ProductDistribution cannot be given new parameters: call policy.get_distribution again")

    proba_distribution_net = proba_distribution = actions_from_params = log_prob_from_params = _reject_parameters
