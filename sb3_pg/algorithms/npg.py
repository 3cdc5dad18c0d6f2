"""The natural policy gradient in batches (Kakade 2001; Rajeswaran et al. 2017)."""

from typing import Any

import torch as th
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_pg.algorithms.arguments import collect_constructor_arguments
from sb3_pg.algorithms.base import PolicyGradient
from sb3_pg.policies import Policy
from sb3_pg.rules.base import BaseRule
from sb3_pg.rules.npg_critics import NaturalGradientWithLstd, NaturalGradientWithSgdCritic
from sb3_pg.settings import AUTO, NPGSettings
from sb3_pg.settings.resolver import HyperparameterResolver


class NPG(PolicyGradient):
    """The natural policy gradient, updated after each batch of steps.

    θ += sqrt(2 KL / gᵀF⁻¹g) F⁻¹g, with g from GAE. The KL divergence is checked after the step.

    :param policy: ``"LinearPolicy"``, ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"`` or a subclass of one.
    :param env: The environment, or its Gymnasium id.
    :param learning_rate: The learning rate of a network critic, as in sb3-contrib's TRPO. ``target_kl`` sets the
        actor's step size.
    :param n_steps: The number of steps per environment in a batch.
    :param target_kl: The mean KL divergence of an update: a number, or a function of the progress remaining.
    :param gae_lambda: The λ of GAE and of the critic's targets.
    :param critic: ``"lstsq"``, for LSTD(λ) on features, or ``"network"``.
    :param critic_ridge: The ridge coefficient that regularises a least-squares critic toward its previous weights.
    :param critic_memory: The factor by which a least-squares critic discounts earlier batches at each update.
    :param critic_anchor: Whether a least-squares critic bootstraps at a time limit from its previous weights, clipped
        to the range of possible returns.
    :param batch_size: The minibatch size of a network critic.
    :param n_critic_updates: The number of epochs of a network critic on each batch.
    :param cg_damping: The damping ε in (F + εI)⁻¹.
    :param cg_max_steps: The maximum number of conjugate gradient iterations, if θ is too large for a direct solve.
    :param normalize_advantage: Whether advantages are standardised. The step size then decreases if they approach 0.
    :param std_weight: Scales the components of g for a Gaussian's σ. A value below 1 prolongs exploration.
    :param discount_updates: Whether g and F weight step t by γᵗ.
    :param ent_coef: The coefficient of the entropy bonus, or a function of the progress remaining.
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

    rule_class = NaturalGradientWithSgdCritic

    def __init__(
        self,
        policy: str | type[Policy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule = AUTO,
        *,
        n_steps: int = AUTO,
        target_kl: float | Schedule = AUTO,
        gae_lambda: float = AUTO,
        critic: str = AUTO,
        critic_ridge: float = NPGSettings.critic_ridge,
        critic_memory: float = AUTO,
        critic_anchor: bool = AUTO,
        batch_size: int = NPGSettings.batch_size,
        n_critic_updates: int = AUTO,
        cg_damping: float = AUTO,
        cg_max_steps: int = NPGSettings.cg_max_steps,
        normalize_advantage: bool = AUTO,
        std_weight: float = AUTO,
        discount_updates: bool = NPGSettings.discount_updates,
        ent_coef: float | Schedule = NPGSettings.ent_coef,
        critic_learning_rate: float | Schedule = AUTO,
        gamma: float = AUTO,
        preset: str | None = NPGSettings.preset,
        step_rule: str = AUTO,
        max_grad_norm: float | None = NPGSettings.max_grad_norm,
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

    def select_rule(self, settings: NPGSettings) -> type[BaseRule]:
        return NaturalGradientWithLstd if settings.critic == "lstsq" else NaturalGradientWithSgdCritic

    def get_default_policy_kwargs(self, resolver: HyperparameterResolver) -> dict[str, Any]:
        defaults = super().get_default_policy_kwargs(resolver)
        if resolver.critic == "network" and resolver.has_linear_policy:
            defaults.pop("critic_features", None)
            defaults["net_arch"] = {"vf": [64, 64]}
        return defaults if resolver.textbook else {**defaults, "layer_norm": True}

    def get_policy_role(self, resolver: HyperparameterResolver) -> dict[str, Any]:
        return dict.fromkeys(["linear_critic", "solved_critic"], resolver.critic == "lstsq")

    def adapt_settings(self, settings: NPGSettings) -> NPGSettings:
        if settings.normalize_advantage and settings.n_steps * self.n_envs < 2:
            raise ValueError(
                f"Expected n_steps × n_envs >= 2 with normalize_advantage=True, got n_steps={settings.n_steps} and "
                f"n_envs={self.n_envs}"
            )
        return settings
