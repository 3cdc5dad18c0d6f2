"""Actor-critic (Sutton & Barto 2018, 13.5 and 13.6), with n-step, compatible and off-policy variants."""

from typing import Any

import torch as th
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_pg.algorithms.arguments import STREAMING_POLICY_KWARGS, collect_constructor_arguments
from sb3_pg.algorithms.base import PolicyGradient
from sb3_pg.policies import Policy
from sb3_pg.rules.actor_critic import ContinuingActorCritic, EpisodicActorCritic
from sb3_pg.rules.base import BaseRule
from sb3_pg.rules.compatible import CompatibleActorCritic, ContinuingCompatibleActorCritic
from sb3_pg.rules.intentional import IntentionalActorCritic
from sb3_pg.rules.n_step import NStepActorCritic
from sb3_pg.rules.off_pac import OffPAC
from sb3_pg.settings import AUTO, ActorCriticSettings
from sb3_pg.settings.resolver import HyperparameterResolver

#: Maps ``(critic, average_reward)`` to the update rule.
_RULES = {
    ("td", False): EpisodicActorCritic,
    ("td", True): ContinuingActorCritic,
    ("compatible", False): CompatibleActorCritic,
    ("compatible", True): ContinuingCompatibleActorCritic,
    ("gtd", False): OffPAC,
}


class ActorCritic(PolicyGradient):
    """Online actor-critic with eligibility traces or, with ``n_steps``, the n-step actor-critic of A2C.

    δ = R + γ v(S') − v(S); z ← γλ z + γᵗ ∇ln π(A|S); θ += α δ z. Updates are averaged over the environments.

    :param policy: ``"LinearPolicy"``, ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"`` or a subclass of one.
    :param env: The environment, or its Gymnasium id.
    :param learning_rate: The actor's learning rate, or a function of the progress remaining.
    :param trace_lambda: The decay λ of the traces. 0 gives the one-step method.
    :param critic_trace_lambda: The decay of the critic's trace. By default it equals ``trace_lambda``.
    :param n_steps: The number of steps per environment between updates, or None to update at every step. The default
        is None, or 5 if one of the next three arguments is passed.
    :param gae_lambda: The λ of GAE within a rollout. The default of 1 gives n-step returns.
    :param vf_coef: The weight of the critic's mean squared error, with ``n_steps``.
    :param normalize_advantage: Whether each rollout's advantages are standardised.
    :param use_rms_prop: True selects ``step_rule="rmsprop"`` and False selects ``"adam"``, as in A2C.
    :param rms_prop_eps: The ε of RMSprop.
    :param critic: ``"td"``; ``"compatible"``, which also fits the advantage as w·∇ln π; or ``"gtd"``, for Off-PAC.
    :param natural: Whether the actor steps along the compatible critic's w, which is the natural gradient.
    :param average_reward: Whether to maximise the reward per step, for a continuing task.
    :param discount_updates: Whether the actor's update at step t is weighted by γᵗ.
    :param ent_coef: The coefficient of the entropy bonus, or a function of the progress remaining.
    :param restraint: The coefficient of the penalty on samples outside the action bounds, or on a saturated softmax.
    :param behavior_policy: The policy that selects the actions, or None for on-policy learning. It requires
        ``critic="gtd"``, which is then the default.
    :param auxiliary_learning_rate: The learning rate of the compatible weights w, or of GTD's correction weights u.
    :param reward_learning_rate: The learning rate of the average reward estimate.
    :param critic_learning_rate: The critic's learning rate, or a function of the progress remaining.
    :param gamma: The discount factor.
    :param preset: ``"textbook"`` selects the defaults of the published algorithm. None selects the tuned defaults.
    :param step_rule: The optimizer: ``"sgd"``, ``"bounded"``, ``"adam"``, ``"rmsprop"`` or ``"intentional"``.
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

    rule_class = EpisodicActorCritic

    def __init__(
        self,
        policy: str | type[Policy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule = AUTO,
        *,
        trace_lambda: float = AUTO,
        critic_trace_lambda: float = AUTO,
        n_steps: int | None = AUTO,
        gae_lambda: float = AUTO,
        vf_coef: float = ActorCriticSettings.vf_coef,
        normalize_advantage: bool = ActorCriticSettings.normalize_advantage,
        use_rms_prop: bool | None = ActorCriticSettings.use_rms_prop,
        rms_prop_eps: float = ActorCriticSettings.rms_prop_eps,
        critic: str = AUTO,
        natural: bool = ActorCriticSettings.natural,
        average_reward: bool = ActorCriticSettings.average_reward,
        discount_updates: bool = AUTO,
        ent_coef: float | Schedule = ActorCriticSettings.ent_coef,
        restraint: float = AUTO,
        behavior_policy: Any = ActorCriticSettings.behavior_policy,
        auxiliary_learning_rate: float | Schedule = AUTO,
        reward_learning_rate: float = ActorCriticSettings.reward_learning_rate,
        critic_learning_rate: float | Schedule = AUTO,
        gamma: float = ActorCriticSettings.gamma,
        preset: str | None = ActorCriticSettings.preset,
        step_rule: str = AUTO,
        max_grad_norm: float | None = ActorCriticSettings.max_grad_norm,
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

    def select_rule(self, settings: ActorCriticSettings) -> type[BaseRule]:
        if settings.n_steps:
            return NStepActorCritic
        is_intentional = settings.step_rule == "intentional"
        return IntentionalActorCritic if is_intentional else _RULES[settings.critic, settings.average_reward]

    def _setup_model(self) -> None:
        """Reset a saved ``step_rule="intentional"`` if ``load`` selects another variant, which may not support it."""
        overridden_names = set(self._saved_model.overridden_names if "_saved_model" in vars(self) else ())
        selects_variant = {"critic", "average_reward", "n_steps"} & overridden_names
        if selects_variant and "step_rule" not in overridden_names and vars(self)["step_rule"] == "intentional":
            self.step_rule = AUTO
        super()._setup_model()

    def adapt_settings(self, settings: ActorCriticSettings) -> ActorCriticSettings:
        if settings.step_rule == "intentional" and (any(self.policy.linear.values()) or self.policy.uses_optimizer):
            raise ValueError(
                "step_rule='intentional' needs networks as actor and critic, and no optimizer_class; got "
                f"linear={self.policy.linear} and optimizer_class={self.policy_kwargs.get('optimizer_class')}"
            )
        selects_adam = self.policy.uses_optimizer and not self.policy_kwargs.get("optimizer_class")
        if settings.step_rule == "rmsprop" and selects_adam:
            raise ValueError(
                f"optimizer_kwargs={self.policy_kwargs['optimizer_kwargs']} selects torch's Adam, but RMSprop was "
                "requested. Add optimizer_class='RMSprop' to policy_kwargs, or omit optimizer_kwargs"
            )
        return super().adapt_settings(settings)

    def get_default_policy_kwargs(self, resolver: HyperparameterResolver) -> dict[str, Any]:
        return {**super().get_default_policy_kwargs(resolver), **({} if resolver.textbook else STREAMING_POLICY_KWARGS)}

    def get_policy_role(self, resolver: HyperparameterResolver) -> dict[str, Any]:
        return {"linear_critic": resolver.critic == "gtd"}
