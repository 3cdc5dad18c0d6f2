"""Actor-critic with eligibility traces (Sutton & Barto 2018, 13.5). With λ = 0 it is the one-step method."""

from typing import Any

from sb3_pg.jit import kernel
from sb3_pg.rules import Learner, Rule, Trace, Transition, learner, trace
from sb3_pg.settings import ActorCriticSettings


class EpisodicActorCritic(Rule):
    """The actor-critic for episodic tasks. It maximises the discounted return."""

    settings_class = ActorCriticSettings
    implied_options = dict(critic="td", average_reward=False)

    critic: Learner = learner("critic")
    z: Trace = trace("actor", decays_by="trace_lambda")
    z_w: Trace = trace("critic", decays_by="critic_trace_lambda")

    def learn(self, config: ActorCriticSettings, transition: Transition) -> None:
        delta = transition.reward + config.gamma * transition.next_value - transition.value  # δ = R + γ v(S') − v(S)
        transition.restrain(config.restraint, delta)
        self.z_w.update(config.gamma * config.critic_trace_lambda, transition.value_gradient)  # z_w ← γλ_w z_w + ∇v(S)
        self.z.update(config.gamma * config.trace_lambda, transition.score, transition.discount)  # z ← γλ z + γᵗ ψ
        self.critic.ascend(config.critic_learning_rate, self.z_w, delta)  # w += α_w δ z_w
        self.actor.ascend(config.learning_rate, self.z, delta)  # θ += α δ z
        transition.log_error(delta, transition.value)


class ContinuingActorCritic(EpisodicActorCritic):
    """The actor-critic for continuing tasks (Sutton & Barto 2018, 13.6). It maximises the reward per step."""

    implied_options = dict(critic="td", average_reward=True)

    #: R̄, in the reward's units.
    average_reward: float = 0.0

    def learn(self, config: ActorCriticSettings, transition: Transition) -> None:
        reward = transition.reward - self.average_reward / transition.unit
        delta = reward + transition.next_value - transition.value  # δ = R − R̄ + v(S') − v(S)
        self.average_reward += config.reward_learning_rate * transition.unit * transition.mean(delta)  # R̄ += α_R δ
        transition.restrain(config.restraint, delta)
        self.z_w.update(config.critic_trace_lambda, transition.value_gradient)  # z_w ← λ_w z_w + ∇v(S)
        self.z.update(config.trace_lambda, transition.score)  # z ← λ z + ψ
        self.critic.ascend(config.critic_learning_rate, self.z_w, delta)  # w += α_w δ z_w
        self.actor.ascend(config.learning_rate, self.z, delta)  # θ += α δ z
        transition.log_error(delta, transition.value)

    @kernel
    def reward_offset(self) -> float:
        return self.average_reward

    def figures(self) -> dict[str, Any]:
        return {"average_reward": self.average_reward}
