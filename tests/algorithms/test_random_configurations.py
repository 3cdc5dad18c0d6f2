"""Random spaces, policies and options. SB3_PG_DRAWS sets the number of samples. A failure prints its seed."""

import os
import warnings
from collections import Counter
from copy import deepcopy

import numpy as np
import pytest
from gymnasium import spaces
from helpers.models import (
    ALGORITHMS,
    LOW_LEARNING_RATES,
    REPLAY_KWARGS,
    SmallExtractor,
    assert_same_run,
    get_weights,
    is_valid_action,
    make_dummy_vec_env,
    make_image_space,
    save_and_load,
)
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise

from sb3_pg import DPG, NPG, REINFORCE, ActorCritic

SAMPLE_COUNT = int(os.environ.get("SB3_PG_DRAWS", 120))
SHAPES = [(), (1,), (2,), (3,), (2, 1), (2, 2)]
FEATURES = [
    "raw",
    "onehot",
    dict(kind="tiles", n_tilings=2, n_tiles=2, max_size=61),
    dict(kind="tiles", n_tilings=3, n_tiles=1, max_size=61, low=-2, high=2),
    dict(kind="fourier", order=1),
    dict(kind="rbf", n_centers=2),
    dict(kind="rff", n_features=5),
    "polynomial",
]
#: Each option is included with probability 0.25.
SHARED_OPTIONS = dict(
    gamma=[0, 0.9, 1],
    preset=["textbook"],
    step_rule=["sgd", "bounded", "adam"],
    max_grad_norm=[0.5],
    normalize_reward=[False, True],
)
STOCHASTIC_OPTIONS = dict(discount_updates=[False, True], ent_coef=[0.01])
OPTIONS = {
    REINFORCE: dict(
        baseline=["none", "mean", "leave_one_out", "value"],
        n_episodes=[1, 3],
        reward_to_go=[False],
        batch_size=[None, 1, 3],
        critic_batch_size=[None, 2],
        **STOCHASTIC_OPTIONS,
    ),
    ActorCritic: dict(
        critic=["td", "compatible", "gtd"],
        trace_lambda=[0, 0.5, 1],
        natural=[True],
        average_reward=[True],
        **STOCHASTIC_OPTIONS,
    ),
    DPG: dict(natural=[True]),
    NPG: dict(
        critic=["lstsq", "network"],
        gae_lambda=[0, 1],
        normalize_advantage=[False],
        cg_damping=[0, 0.1],
        **STOCHASTIC_OPTIONS,
    ),
}
POLICY_OPTIONS = dict(
    activation_fn=["ReLU", "GELU", "Softsign"],
    layer_norm=[False, True],
    bias=[False],
    std=["fixed", "learned", "state"],
    normalize_observations=[False, True],
    scale_actions=[False],
    dtype=["float64"],
)


class ConfigSampler:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def choose_value(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def sample_bernoulli(self, probability):
        return self.rng.random() < probability

    def sample_options(self, options):
        return {name: self.choose_value(*values) for name, values in options.items() if self.sample_bernoulli(0.25)}

    def sample_box(self, *extra_bounds):
        dtype = self.choose_value(np.float32, np.float32, np.float64, np.float16, np.int32)
        bounds = [(-1, 1), (0, 3), (-3, -1), (2, 2), *(extra_bounds if dtype in (np.float32, np.float64) else [])]
        return spaces.Box(*self.choose_value(*bounds), self.choose_value(*SHAPES), dtype)

    def sample_discrete_space(self):
        shape = self.choose_value(*SHAPES[1:])
        return self.choose_value(
            spaces.Discrete(self.choose_value(1, 2, 5), start=self.choose_value(0, -1, 2)),
            spaces.MultiDiscrete(self.rng.integers(1, 4, shape), start=self.rng.integers(-1, 2, shape)),
            spaces.MultiBinary(shape),
        )

    def sample_component_space(self):
        return (
            self.sample_box((-np.inf, np.inf), (0, np.inf))
            if self.sample_bernoulli(0.6)
            else self.sample_discrete_space()
        )

    def sample_observation_space(self):
        components = [self.sample_component_space(), self.sample_component_space()]
        return self.choose_value(
            *components,
            components[0],
            spaces.Tuple(components),
            spaces.Dict(a=components[0], b=components[1]),
            make_image_space(2, 2, 1),
        )

    def sample_policy(self, observation_space):
        network = "MultiInputPolicy" if isinstance(observation_space, spaces.Dict) else "MlpPolicy"
        policy, policy_kwargs = self.choose_value("LinearPolicy", network), self.sample_options(POLICY_OPTIONS)
        if policy == "LinearPolicy" or self.sample_bernoulli(0.1):
            policy_kwargs.update(
                features=self.choose_value("raw", *FEATURES),
                **self.sample_options(dict(critic_features=["same", *FEATURES])),
            )
        if policy != "LinearPolicy":
            policy_kwargs["net_arch"] = self.choose_value([], [3], [3, 2], dict(pi=[2], vf=[]), dict(pi=[], vf=[2]))
            if self.sample_bernoulli(0.15):
                policy_kwargs["features_extractor_class"] = SmallExtractor
        if self.sample_bernoulli(0.1):
            policy_kwargs["optimizer_class"] = self.choose_value("Adam", "RMSprop", "SGD")
        return policy, policy_kwargs

    def sample_arguments(self, algorithm, action_space):
        arguments = {
            **self.sample_options(SHARED_OPTIONS),
            **self.sample_options(OPTIONS[algorithm]),
            **LOW_LEARNING_RATES,
        }
        if algorithm is DPG:
            arguments.update(
                self.choose_value(
                    {},
                    REPLAY_KWARGS,
                    *({"critic": critic} for critic in ("compatible", "gq", "lstsq", "gradient", "q")),
                )
            )
            if self.sample_bernoulli(0.3):
                arguments["action_noise"] = OrnsteinUhlenbeckActionNoise(
                    np.zeros(action_space.shape), np.ones(action_space.shape)
                )
        elif algorithm is not NPG and self.sample_bernoulli(0.15):
            arguments["behavior_policy"] = dict(mean=0, std=2) if isinstance(action_space, spaces.Box) else "uniform"
        if algorithm is NPG or arguments.get("critic") == "lstsq":
            arguments["n_steps"] = self.choose_value(1, 4, 7)
        return arguments


def run_configuration(seed):
    """Return "trained", or "rejected" if the constructor raised a ``ValueError`` that names one of its arguments."""
    sampler = ConfigSampler(seed)
    algorithm, observation_space, n_envs = (
        sampler.choose_value(*ALGORITHMS),
        sampler.sample_observation_space(),
        sampler.choose_value(1, 1, 2, 3),
    )
    max_float = float(np.finfo(np.float32).max)
    action_space = (
        sampler.sample_box((-max_float, max_float))
        if algorithm is DPG or sampler.sample_bernoulli(0.4)
        else sampler.sample_discrete_space()
    )
    (policy, policy_kwargs), arguments = (
        sampler.sample_policy(observation_space),
        sampler.sample_arguments(algorithm, action_space),
    )
    print(
        f"Seed {seed}:", algorithm.__name__, n_envs, observation_space, action_space, policy, policy_kwargs, arguments
    )
    env = make_dummy_vec_env(
        n_envs,
        observation_space=observation_space,
        action_space=action_space,
        max_episode_steps=sampler.choose_value(1, 4),
    )
    try:
        with warnings.catch_warnings(record=True) as unused_option_warnings:
            warnings.filterwarnings("always", ".* has no effect")
            model = algorithm(policy, env, policy_kwargs=policy_kwargs, seed=seed, device="cpu", **arguments)
    except ValueError as error:
        assert any(name in str(error) for name in [*arguments, *policy_kwargs]), error
        return "rejected"
    assert all(str(warning.message).split()[0] in arguments for warning in unused_option_warnings)
    model.learn(17 * n_envs)
    assert model._n_updates and np.isfinite(get_weights(model.policy)).all()
    loaded = save_and_load(model, deepcopy(env), force_reset=False)
    loaded.replay_buffer = deepcopy(getattr(model, "replay_buffer", None))
    assert_same_run(*(run.learn(6 * n_envs, reset_num_timesteps=False) for run in (model, loaded)))
    observation = env.envs[0].reset()[0]
    for deterministic in (False, True):
        action_before_save, action_after_load = (
            run.predict(observation, deterministic=deterministic)[0] for run in (model, loaded)
        )
        assert is_valid_action(action_before_save, action_space) and np.array_equal(
            action_before_save, action_after_load
        )
    assert all(is_valid_action(action, action_space) for action in loaded.predict(model.env.reset())[0])
    return "trained"


@pytest.mark.parametrize("first_seed", range(0, SAMPLE_COUNT, 20))
def test_random_configuration_trains_resumes_and_predicts_or_raises(first_seed, record_property):
    outcomes = Counter(run_configuration(seed) for seed in range(first_seed, first_seed + 20))
    record_property("outcomes", dict(outcomes))
    assert outcomes["trained"] >= 5
