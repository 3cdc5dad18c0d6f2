"""Resolution of constructor arguments and defaults to a value for every option."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from gymnasium import spaces

from sb3_pg.envs.spaces import count_box_components
from sb3_pg.settings.options import SameAs, get_declared_options, is_auto


class HyperparameterResolver:
    """Resolves each option on first access, so that defaults can depend on each other in any order.

    :param arguments: A value or ``"auto"`` for each option.
    :param observations: The codec of the observation space.
    :param custom_rule: The rule class, if a user's algorithm set one. Its ``implied_options`` become defaults.
    :param build_policy: Builds the policy. It may read the options on which the policy depends.
    """

    def __init__(
        self,
        settings_class: type,
        arguments: dict[str, Any],
        n_envs: int,
        observations: Any,
        action_space: spaces.Space,
        custom_rule: Any,
        has_linear_policy: bool,
        policy_kwargs: dict[str, Any],
        build_policy: Callable[[HyperparameterResolver], Any],
    ):
        self.settings_class, self.options = settings_class, get_declared_options(settings_class)
        self.n_envs, self.observations, self.observation_space = n_envs, observations, observations.space
        self.action_space, self.custom_rule = action_space, custom_rule
        self.has_linear_policy, self.policy_kwargs, self._build_policy = has_linear_policy, policy_kwargs, build_policy
        #: The checked values of the options that are not ``"auto"``.
        self.explicit_values = {
            name: self.options[name].check(name, value) for name, value in arguments.items() if not is_auto(value)
        }
        #: Maps each option whose default is ``SameAs`` another option to the name of that option.
        self.linked_options: dict[str, str] = {}

    @cached_property
    def policy(self) -> Any:
        return self._build_policy(self)

    @property
    def textbook(self) -> bool:
        return self.preset == "textbook"

    @property
    def has_continuous_actions(self) -> bool:
        """Whether the action space is a Box, or has one as a part."""
        return count_box_components(self.action_space) > 0

    def __getattr__(self, name: str) -> Any:
        if name not in self.options:
            return object.__getattribute__(self, name)
        value = vars(self)[name] = (
            self.explicit_values[name] if name in self.explicit_values else self._resolve_default(name)
        )
        return value

    def _resolve_default(self, name: str) -> Any:
        if self.custom_rule and name in self.custom_rule.implied_options:
            return self.custom_rule.implied_options[name]
        declaration = self.options[name]
        value = declaration.textbook if not is_auto(declaration.textbook) and self.textbook else declaration.default
        value = value(self) if callable(value) else value
        if isinstance(value, SameAs):
            self.linked_options[name] = value.name
            return getattr(self, value.name)
        return declaration.check(name, value)

    def compute_rate_per_feature(self, head: str, network: float, dense: float, sparse: float) -> float:
        """Return the default learning rate of the actor (``head="pi"``) or the critic (``head="vf"``).

        :param network: The rate for a network.
        :param dense: The rate for a linear map of dense features, before division by their number.
        :param sparse: The rate for a linear map of sparse features, before division by the number of active ones.
        """
        if not self.policy.linear[head]:
            return network
        encoder = self.policy.actor_encoder if head == "pi" else self.policy.critic_encoder
        is_sparse = encoder.features is not None and encoder.features.sparse
        return (sparse if is_sparse else dense) / encoder.active_count

    def create_settings(self) -> Any:
        """Resolve every option, and return the settings dataclass, which validates their combination."""
        return self.settings_class(**{name: getattr(self, name) for name in self.options})
