"""REINFORCE (Williams 1992; Sutton & Barto 2018, 13.3 and 13.4)."""

from typing import Any

import torch as th
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_pg.algorithms.arguments import collect_constructor_arguments
from sb3_pg.algorithms.base import PolicyGradient
from sb3_pg.policies import Policy
from sb3_pg.rules.base import BaseRule
from sb3_pg.rules.baselines import ReinforceLeavingOneOut, ReinforceWithBaseline, ReinforceWithMean
from sb3_pg.rules.reinforce import Reinforce
from sb3_pg.settings import AUTO, ReinforceSettings

_RULES = {
    "none": Reinforce,
    "mean": ReinforceWithMean,
    "leave_one_out": ReinforceLeavingOneOut,
    "value": ReinforceWithBaseline,
}


class REINFORCE(PolicyGradient):
    """The Monte Carlo policy gradient, updated after complete episodes.

    θ += α γᵗ (G − b) ∇ln π(A|S), summed over steps and averaged over episodes.

    :param policy: ``"LinearPolicy"``, ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"`` or a subclass of one.
    :param env: The environment, or its Gymnasium id.
    :param learning_rate: The actor's learning rate, or a function of the progress remaining.
    :param n_episodes: The number of episodes per update. Each environment contributes its first ceil(n_episodes /
        n_envs).
    :param baseline: ``"none"``, ``"mean"`` (of earlier batches), ``"leave_one_out"`` or a learned ``"value"``.
    :param reward_to_go: Whether G is the return from step t. If False, it is the episode's discounted return.
    :param discount_updates: Whether the actor's update at step t is weighted by γᵗ.
    :param batch_size: The number of transitions per gradient step. None uses the whole batch, which is unbiased. 1
        gives the book's update for each t.
    :param critic_batch_size: The minibatch size of the learned baseline. None updates it together with the actor.
    :param normalize_advantage: Whether G − b is divided by its running mean absolute value. It is never centred.
    :param horizon_baseline: Whether the learned baseline is scaled down toward the time limit, as the return is.
    :param full_rate_steps: If the mean batch has fewer steps than this, the learning rate is multiplied by the square
        root of the ratio. None disables this.
    :param ent_coef: The coefficient of the entropy bonus, or a function of the progress remaining.
    :param restraint: The coefficient of the penalty on samples outside the action bounds, or on a saturated softmax.
    :param behavior_policy: The policy that selects the actions, or None for on-policy learning. Importance ratios keep
        the estimate unbiased.
    :param critic_learning_rate: The critic's learning rate, or a function of the progress remaining.
    :param gamma: The discount factor.
    :param preset: ``"textbook"`` selects the defaults of the published algorithm. None selects the tuned defaults.
    :param step_rule: The optimizer: ``"sgd"``, ``"bounded"``, ``"adam"`` or ``"rmsprop"``.
    :param max_grad_norm: The norm to which a gradient is clipped before the step rule, or None for no clipping.
    :param normalize_reward: Whether rewards are divided by the running scale of the return, with outliers clipped.
    :param settling_steps: The time scale of the actor's step size decay, in timesteps. None disables the decay.
    :param stats_window_size: The number of episodes that the ``rollout/`` metrics average over.
    :param tensorboard_log: The directory for TensorBoard logs, or None.
    :param policy_kwargs: Further arguments of the policy's constructor.
    :param verbose: 1 prints the metrics and the back ends.
    :param seed: Seeds the initial weights, the environment and the model's random generators.
    :param device: A torch device. ``"auto"`` selects a GPU only for a large policy.
    :param _init_setup_model: Whether the constructor builds the policy. ``load`` passes False.
    :param kwargs: The options of a custom rule, and arguments of other SB3 algorithms at their neutral defaults.
    """

    rule_class = Reinforce

    def __init__(
        self,
        policy: str | type[Policy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule = AUTO,
        *,
        n_episodes: int = AUTO,
        baseline: str | None = AUTO,
        reward_to_go: bool = ReinforceSettings.reward_to_go,
        discount_updates: bool = AUTO,
        batch_size: int | None = AUTO,
        critic_batch_size: int | None = AUTO,
        normalize_advantage: bool = AUTO,
        horizon_baseline: bool = AUTO,
        full_rate_steps: int | None = AUTO,
        ent_coef: float | Schedule = ReinforceSettings.ent_coef,
        restraint: float = AUTO,
        behavior_policy: Any = ReinforceSettings.behavior_policy,
        critic_learning_rate: float | Schedule = AUTO,
        gamma: float = ReinforceSettings.gamma,
        preset: str | None = ReinforceSettings.preset,
        step_rule: str = AUTO,
        max_grad_norm: float | None = ReinforceSettings.max_grad_norm,
        normalize_reward: bool = AUTO,
        settling_steps: int | None = AUTO,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        **kwargs: Any,
    ):
        super().__init__(**collect_constructor_arguments(locals()))

    def select_rule(self, settings: ReinforceSettings) -> type[BaseRule]:
        return _RULES[settings.baseline]

    def adapt_settings(self, settings: ReinforceSettings) -> ReinforceSettings:
        if settings.baseline == "leave_one_out" and max(settings.n_episodes, self.n_envs) < 2:
            raise ValueError(
                "baseline='leave_one_out' needs n_episodes of at least 2, or several environments; got "
                f"n_episodes={settings.n_episodes} and n_envs={self.n_envs}"
            )
        return settings
