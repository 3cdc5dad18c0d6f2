"""Invalid arguments and excessive sizes raise a ``ValueError`` that names them, before any large allocation."""

import inspect
import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces
from helpers.models import (
    RandomObservationEnv,
    build_model,
    make_box,
    make_dummy_vec_env,
    make_image_space,
    parametrize_algorithms,
    save_and_load,
    save_to_buffer,
)
from stable_baselines3 import A2C, DDPG, PPO
from stable_baselines3.common.noise import NormalActionNoise

from sb3_pg import DPG, NPG, REINFORCE, ActorCritic
from sb3_pg.analysis import optimal_return


@parametrize_algorithms
def test_constructor_and_load_validate_each_argument(algorithm):
    file = save_to_buffer(build_model(algorithm))
    for name in [*algorithm.get_options(), "seed", "stats_window_size"]:
        for value in ("nonsense", -2, float("nan")):
            with pytest.raises(ValueError, match=name):
                build_model(algorithm, **{name: value})
        with pytest.raises(ValueError, match=name):
            algorithm.load(file, **{name: -2})


@parametrize_algorithms
def test_auto_is_resolved_or_raises(algorithm):
    for name in algorithm.get_options():
        try:
            model = build_model(algorithm, **{name: "auto"})
        except ValueError as error:
            assert name in str(error) and "'auto'" in str(error)
        else:
            assert getattr(model, name) != "auto", name


@parametrize_algorithms
def test_misspelled_argument_error_suggests_correct_name(algorithm):
    with pytest.raises(ValueError, match=r"'gama'.*'gamma'"):
        build_model(algorithm, gama=0.9)
    with pytest.raises(ValueError, match=r"'gama'.*'gamma'"):
        save_and_load(build_model(algorithm), gama=0.9)
    with pytest.raises(ValueError, match=r"'netarch'.*'net_arch'"):
        build_model(algorithm, policy_kwargs=dict(netarch=[4]))


@parametrize_algorithms
def test_unsupported_sb3_argument_error_gives_reason(algorithm):
    sb3_names = {name for sb3_algorithm in (PPO, A2C, DDPG) for name in inspect.signature(sb3_algorithm).parameters}
    common_names = {
        "policy",
        "env",
        "policy_kwargs",
        "stats_window_size",
        "tensorboard_log",
        "verbose",
        "seed",
        "device",
    }
    file = save_to_buffer(build_model(algorithm))
    for name in sb3_names - common_names - {"_init_setup_model", *algorithm.get_options()}:
        with pytest.raises(ValueError, match=rf"{name} does not apply to {algorithm.__name__}: \w+"):
            build_model(algorithm, **{name: 1})
        with pytest.raises(ValueError, match=f"{name} does not apply"):
            algorithm.load(file, **{name: 1})
    for name in ("share_features_extractor", "squash_output", "use_expln"):
        with pytest.raises(ValueError, match=rf"{name} does not apply.*: \w+"):
            build_model(algorithm, policy_kwargs={name: True})


@parametrize_algorithms
@pytest.mark.parametrize(
    "policy_kwargs",
    [
        dict(net_arch=64),
        dict(net_arch=[0]),
        dict(net_arch=[8, dict(pi=[4])]),
        dict(activation_fn="Rel"),
        dict(features="tile"),
        dict(std="small"),
        dict(log_std_init=float("nan")),
        dict(dtype="float16"),
        dict(optimizer_class=dict),
        dict(optimizer_kwargs=dict(lr=0.1)),
        dict(features_extractor_class=3),
    ],
)
def test_invalid_policy_kwargs_raise(algorithm, policy_kwargs):
    with pytest.raises(ValueError, match=next(iter(policy_kwargs))):
        build_model(algorithm, policy_kwargs=policy_kwargs)


@pytest.mark.parametrize(("algorithm", "critic"), [(ActorCritic, "gtd"), (DPG, "q"), (NPG, "lstsq")])
def test_load_raises_if_critic_needs_other_networks(algorithm, critic):
    with pytest.raises(ValueError, match=f"critic='{critic}'"):
        save_and_load(build_model(algorithm, **({"critic": "gradient"} if algorithm is DPG else {})), critic=critic)


def test_use_sde_false_is_accepted_by_constructor_and_load():
    assert not save_and_load(build_model(NPG, use_sde=False), use_sde=False).use_sde


def test_action_noise_of_wrong_size_raises():
    with pytest.raises(ValueError, match="action_noise"):
        build_model(DPG, action_noise=NormalActionNoise(np.zeros(3), np.ones(3)))


def make_linear_model_factory(algorithm, space, features, **kwargs):
    return lambda: build_model(
        algorithm,
        RandomObservationEnv(space),
        "LinearPolicy",
        dict(features=features, critic_features=features),
        **kwargs,
    )


MILLION_TILES = dict(kind="tiles", max_size=10**6)
OVERSIZED_CASES = {
    "fourier": (make_linear_model_factory(ActorCritic, make_box(100), "fourier"), r"10\^60 Fourier.*'rff'"),
    "rbf": (make_linear_model_factory(REINFORCE, make_box(100), "rbf"), r"10\^70 RBF.*'rff'"),
    "polynomial": (
        make_linear_model_factory(DPG, make_box(100), dict(kind="polynomial", degree=4)),
        r"4,598,126 polynomial.*'rff'",
    ),
    "table": (
        make_linear_model_factory(ActorCritic, spaces.MultiDiscrete([100] * 5), "onehot"),
        r"10,000,000,000 one-hot.*'tiles'",
    ),
    "one-hot input": (
        lambda: build_model(NPG, RandomObservationEnv(spaces.Discrete(10**6))),
        r"one-hot inputs.*LinearPolicy",
    ),
    "npg solve": (
        make_linear_model_factory(NPG, make_box(9), MILLION_TILES, critic="lstsq"),
        r"1,000,00\d weights.*'network'",
    ),
    "dpg solve": (
        make_linear_model_factory(DPG, make_box(9), MILLION_TILES, critic="lstsq"),
        r"3,000,00\d weights.*'compatible'",
    ),
    "layer": (lambda: build_model(NPG, policy_kwargs=dict(net_arch=[8, 10**9])), r"GiB.*net_arch"),
    "batch": (lambda: build_model(NPG, n_steps=10**10), r"GiB.*n_steps"),
    "features of a batch": (
        make_linear_model_factory(NPG, make_box(8), "fourier", critic="network", n_steps=10**5),
        r"GiB.*n_steps",
    ),
    "replay": (lambda: build_model(DPG, buffer_size=10**12), r"GiB.*buffer_size"),
    "minibatch": (lambda: build_model(DPG, buffer_size=100, batch_size=10**10), r"GiB.*batch_size"),
    "mdp": (lambda: optimal_return(make_oversized_mdp()), r"100,000 states"),
}


def make_oversized_mdp():
    env = RandomObservationEnv(spaces.Discrete(10**5), spaces.Discrete(2))
    env.P, env.initial_state_distrib = {}, np.full(10**5, 1e-5)
    return env


@pytest.mark.parametrize("name", OVERSIZED_CASES)
def test_excessive_size_raises_before_allocation(name):
    create, message = OVERSIZED_CASES[name]
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            create()
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


def test_excessive_trace_memory_raises():
    env = make_dummy_vec_env(observation_space=make_image_space(1, 84, 84))
    env.num_envs = 800
    with pytest.raises(ValueError, match=r"traces.*800 environments.*GiB.*trace_lambda=0"):
        ActorCritic("CnnPolicy", env, trace_lambda=0.8, device="cpu")


def test_large_multi_discrete_space_allocates_linear_size_tensors():
    model = build_model(
        ActorCritic, RandomObservationEnv(spaces.MultiDiscrete(np.full((60, 60), 3))), "LinearPolicy"
    ).learn(3)
    assert max(tensor.numel() for tensor in model.policy.state_dict().values()) <= 2 * 3 * 60 * 60
