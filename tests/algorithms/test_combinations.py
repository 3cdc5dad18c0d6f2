"""The intentional step rule, the restraint penalty and replay, in combination with other features."""

import numpy as np
import pytest
from gymnasium import spaces
from helpers.models import RandomObservationEnv, build_model, make_dummy_vec_env, save_and_load
from helpers.scripted_env import ScriptedEnv

from sb3_pg import DPG, REINFORCE, ActorCritic
from sb3_pg.analysis import gradient_report, warm_start
from sb3_pg.rules.actor_critic import EpisodicActorCritic


def collect_step_norms(model, step_count):
    return np.array([model.learn(1, reset_num_timesteps=False).rule.actor.length for _ in range(step_count)])


def test_discounted_update_norms_decay_within_episode():
    step_norms = collect_step_norms(
        build_model(ActorCritic, RandomObservationEnv(max_episode_steps=None), gamma=0.8, discount_updates=True), 60
    )
    assert step_norms[50:].max() < 1e-3 * step_norms[:10].max()


class NarrowingMaskEnv(RandomObservationEnv):
    """Masks all but one action after 50 steps, if ``restricts_actions`` is set."""

    def __init__(self, restricts_actions=True):
        super().__init__(action_space=spaces.Discrete(3), max_episode_steps=None)
        self.restricts_actions = restricts_actions

    def action_masks(self):
        return np.array([True, *2 * [self.time < 50 or not self.restricts_actions]])


def test_step_norms_decay_while_mask_allows_one_action():
    step_norms = collect_step_norms(build_model(ActorCritic, NarrowingMaskEnv()), 150)
    assert step_norms[120:].max() < 0.1 * step_norms[:50].max()


def test_single_action_env_does_not_amplify_entropy_bonus_of_other_env():
    restricts_actions = iter([True, False])
    step_norms = collect_step_norms(
        build_model(
            ActorCritic, make_dummy_vec_env(2, lambda: NarrowingMaskEnv(next(restricts_actions))), ent_coef=0.1
        ),
        200,
    )
    assert step_norms[150:].max() < 3 * step_norms[:50].max()


def test_load_as_unsupported_variant_resets_intentional_step_rule():
    model = build_model(ActorCritic).learn(10)
    assert model.step_rule == save_and_load(model, critic="td").step_rule == "intentional"
    for changes in (dict(critic="compatible"), dict(average_reward=True)):
        assert save_and_load(model, RandomObservationEnv(), **changes).learn(10).step_rule == "bounded"


def test_custom_rule_class_gets_supported_step_rule():
    class EpisodicAlgorithm(ActorCritic):
        rule_class = EpisodicActorCritic

    assert build_model(EpisodicAlgorithm).learn(10).step_rule == "bounded"


@pytest.mark.parametrize("algorithm", [REINFORCE, ActorCritic])
def test_gradient_report_excludes_restraint_by_default(algorithm):
    env = ScriptedEnv(3, lambda t, a: float(a[0]), action_space=spaces.Box(-1, 1, (1,)))
    variants = [{}, dict(restraint=0), dict(restraint=0.5)]
    default, unrestrained, restrained = gradient_report(build_model(algorithm, env), variants, n_samples=10, warmup=0)
    assert (default.mean == unrestrained.mean).all() and (default.mean != restrained.mean).any()


def test_warm_started_replay_model_skips_random_actions():
    model = DPG("MlpPolicy", env := RandomObservationEnv(), seed=0, policy_kwargs=dict(net_arch=[8], log_std_init=-5))
    observations = np.random.default_rng(0).uniform(-1, 1, (100, 3))
    warm_start(model, controller=lambda x: 1 + 0.2 * x[:2], observations=observations, n_steps=0)
    with pytest.warns(UserWarning, match="no update"):
        model.learn(30)
    assert np.abs(np.array(env.action_history) - 1).max() < 0.5
