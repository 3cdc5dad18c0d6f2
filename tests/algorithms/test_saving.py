"""Saving, loading, exact resumption, interruption and seeding."""

import os
import pickle
import signal
import stat
import threading
import time
import zipfile
from contextlib import nullcontext
from copy import deepcopy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers.models import (
    ALGORITHMS,
    CallAtTimestep,
    RandomObservationEnv,
    assert_same_policy,
    assert_same_run,
    build_model,
    build_variant,
    get_weights,
    learn_and_check_warning,
    make_box,
    make_dummy_vec_env,
    parametrize_algorithms,
    parametrize_variants,
    save_and_load,
    save_to_buffer,
)
from stable_baselines3 import DDPG, PPO
from stable_baselines3.common.callbacks import CheckpointCallback, ConvertCallback, EvalCallback
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_pg import DPG, NPG, REINFORCE, ActorCritic


def load_checkpoint(algorithm, directory, timestep, env):
    model = algorithm.load(directory / f"rl_model_{timestep}_steps", env, force_reset=False)
    if getattr(model, "buffer_size", 0):
        model.load_replay_buffer(directory / f"rl_model_replay_buffer_{timestep}_steps")
    return model


@parametrize_variants
@pytest.mark.parametrize("n_envs", [1, 3])
def test_checkpoint_resumes_bitwise(variant, n_envs, tmp_path):
    envs, total_timesteps = {}, 45 * n_envs

    def snapshot_env(callback_locals, _):
        if callback_locals["self"].num_timesteps % (17 * n_envs) == 0:
            envs[callback_locals["self"].num_timesteps] = deepcopy(callback_locals["env"])
        return True

    def build_scheduled_model():
        ignores_learning_rate = variant in ("npg-lstsq", "npg-textbook")
        with pytest.warns(UserWarning, match="learning_rate has no effect") if ignores_learning_rate else nullcontext():
            return build_variant(variant, make_dummy_vec_env(n_envs), learning_rate=lambda progress: 2e-3 * progress)

    uninterrupted, checkpointed = build_scheduled_model().learn(total_timesteps), build_scheduled_model()
    checkpointed.learn(
        total_timesteps, [CheckpointCallback(17, tmp_path, save_replay_buffer=True), ConvertCallback(snapshot_env)]
    )
    assert_same_run(checkpointed, uninterrupted)
    assert uninterrupted._n_updates >= 2 and len(envs) == 2
    for timestep, env in envs.items():
        resumed = load_checkpoint(type(uninterrupted), tmp_path, timestep, env)
        assert_same_run(resumed.learn(total_timesteps - timestep, reset_num_timesteps=False), uninterrupted)


@parametrize_variants
def test_model_loaded_without_env_keeps_state_when_resaved(variant):
    model = build_variant(variant, make_dummy_vec_env(2)).learn(46)
    loaded = save_and_load(model, deepcopy(model.env), force_reset=False)
    resaved = save_and_load(save_and_load(model), deepcopy(model.env), force_reset=False)
    np.testing.assert_equal(deepcopy(save_and_load(model)).collector.state_dict(), model.collector.state_dict())
    assert (save_and_load(model).rollout_buffer is None) == (model.rollout_buffer is None)
    assert_same_run(*(run.learn(40, reset_num_timesteps=False) for run in (resaved, loaded)))


@parametrize_variants
def test_segmented_training_with_save_and_copy_matches_one_call(variant):
    uninterrupted, segmented = (
        build_variant(variant, make_dummy_vec_env(2)).learn(100),
        build_variant(variant, make_dummy_vec_env(2)),
    )
    for call_index in range(10):
        learn_and_check_warning(segmented, 10, reset_num_timesteps=False)
        if call_index == 3:
            file, env = save_to_buffer(segmented), segmented.env
            buffer, segmented = getattr(segmented, "replay_buffer", None), type(segmented).load(file)
            segmented.set_env(env, force_reset=False)
            segmented.replay_buffer = buffer
    assert_same_run(segmented, uninterrupted)
    copied_model = deepcopy(uninterrupted)
    assert_same_run(
        copied_model.learn(30, reset_num_timesteps=False), uninterrupted.learn(30, reset_num_timesteps=False)
    )


@parametrize_algorithms
def test_twenty_short_learn_calls_match_one_long_call(algorithm):
    name = "Pendulum-v1" if algorithm is DPG else "CartPole-v1"
    uninterrupted, segmented = (
        algorithm("MlpPolicy", name, seed=3, policy_kwargs=dict(net_arch=[8])) for _ in range(2)
    )
    for _ in range(20):
        learn_and_check_warning(segmented, 110, reset_num_timesteps=False)
    assert_same_policy(segmented.policy, uninterrupted.learn(2200).policy)
    assert segmented._n_updates == uninterrupted._n_updates > 0


@pytest.mark.parametrize("variant", ["reinforce", "ac", "dpg-replay", "npg-network"])
def test_training_resumes_under_vec_normalize(variant):
    model = build_variant(variant, VecNormalize(make_dummy_vec_env(2))).learn(34)
    env = pickle.loads(pickle.dumps(model.env))
    env.set_venv(deepcopy(model.env.venv))
    env.returns = model.env.returns.copy()  # VecNormalize does not pickle these.
    resumed = save_and_load(model, env, force_reset=False)
    resumed.replay_buffer = deepcopy(getattr(model, "replay_buffer", None))
    assert_same_run(resumed.learn(40, reset_num_timesteps=False), model.learn(40, reset_num_timesteps=False))


@parametrize_variants
def test_mid_episode_save_loads_with_more_envs(variant):
    model = build_variant(variant).learn(25)
    while model._last_episode_starts[0]:
        learn_and_check_warning(model, 1, reset_num_timesteps=False)
    loaded = save_and_load(model, make_dummy_vec_env(4), force_reset=False).learn(0, reset_num_timesteps=False)
    if isinstance(loaded, REINFORCE):  # Only complete episodes remain.
        batch = loaded.rollout_buffer
        assert batch.pos == model.rollout_buffer.pos - model.env.get_attr("time")[0]
    loaded.learn(120, reset_num_timesteps=False)
    assert loaded.num_timesteps == model.num_timesteps + 120 and loaded._n_updates > model._n_updates
    assert (get_weights(loaded.policy) != get_weights(model.policy)).any()
    assert len({action_history[0].tobytes() for action_history in loaded.env.get_attr("action_history")}) > 1


@parametrize_algorithms
@pytest.mark.parametrize("stop_method", ["callback", "ctrl-c"])
def test_stopped_training_resumes_exactly(algorithm, stop_method):
    class InterruptingEnv(RandomObservationEnv):
        def step(self, action):
            if len(self.action_history) == 16:
                signal.raise_signal(signal.SIGINT)
            return super().step(action)

    if stop_method == "callback":
        model = build_model(algorithm).learn(50, CallAtTimestep(17, lambda model: False))
    else:
        model, handler = (
            build_model(algorithm, InterruptingEnv()),
            signal.signal(signal.SIGINT, signal.default_int_handler),
        )
        try:
            with pytest.raises(KeyboardInterrupt):
                model.learn(50)
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        finally:
            signal.signal(signal.SIGINT, handler)
    assert model.num_timesteps == 17
    resumed = save_and_load(model, model.env, force_reset=False)
    resumed.replay_buffer = getattr(model, "replay_buffer", None)
    assert_same_run(resumed.learn(33, reset_num_timesteps=False), build_model(algorithm).learn(50))


@parametrize_algorithms
def test_training_resumes_after_env_exception(algorithm):
    class FailingEnv(RandomObservationEnv):
        def step(self, action):
            result = super().step(action)
            if len(self.action_history) == 17:
                raise KeyboardInterrupt
            return result

    model = build_model(algorithm, FailingEnv())
    with pytest.raises(KeyboardInterrupt):
        model.learn(50)
    resumed = save_and_load(model, model.env, force_reset=False).learn(34, reset_num_timesteps=False)
    assert resumed.num_timesteps == 50 and resumed._n_updates > model._n_updates


@parametrize_variants
def test_seed_determines_run_despite_other_rng_use(variant):
    def consume_random_numbers(model):
        model.predict(np.zeros(3))
        learn_and_check_warning(build_variant(variant, seed=5), 12)
        np.random.normal(), th.rand(1)

    isolated, interleaved = build_variant(variant).learn(40), build_variant(variant)
    consume_random_numbers(interleaved)
    interleaved.learn(
        40,
        [
            EvalCallback(make_dummy_vec_env(), n_eval_episodes=1, eval_freq=13, deterministic=False, verbose=0),
            CallAtTimestep(20, consume_random_numbers),
        ],
    )
    assert_same_run(interleaved, isolated)
    assert (get_weights(build_variant(variant, seed=1).learn(40).policy) != get_weights(isolated.policy)).any()


@parametrize_algorithms
def test_numpy_scalar_arguments_survive_save_and_load(algorithm):
    optimizer_arguments = dict(
        optimizer_class=th.optim.Adam, optimizer_kwargs=dict(eps=np.float64(1e-5), betas=tuple(np.ones(2) / 2))
    )
    learning_rates = dict.fromkeys(
        ["learning_rate", "critic_learning_rate"], lambda progress: np.float64(1e-3) * progress
    )
    model = build_model(
        algorithm, policy_kwargs=optimizer_arguments, gamma=np.float32(0.5), seed=np.int64(1), **learning_rates
    ).learn(25)
    resumed = save_and_load(model, deepcopy(model.env), force_reset=False)
    resumed.replay_buffer = deepcopy(getattr(model, "replay_buffer", None))
    assert_same_run(resumed.learn(25, reset_num_timesteps=False), model.learn(25, reset_num_timesteps=False))


@pytest.mark.parametrize("variant", ["reinforce", "ac", "dpg-gradient", "dpg-replay", "npg-network"])
def test_load_learning_rate_matches_constructor_learning_rate(variant):
    file, expected = save_to_buffer(build_variant(variant)), build_variant(variant, learning_rate=0.0123).learn(40)
    for load_kwargs in (dict(learning_rate=0.0123), dict(custom_objects=dict(learning_rate=0.0123))):
        assert_same_run(type(expected).load(file, RandomObservationEnv(), **load_kwargs).learn(40), expected)


@parametrize_algorithms
def test_custom_objects_replace_policy_kwargs(algorithm):
    model = save_and_load(
        build_model(algorithm), custom_objects=dict(policy_kwargs=dict(net_arch=[5], activation_fn=nn.Softsign))
    )
    assert any(isinstance(layer, nn.Softsign) for layer in model.policy.actor)


@parametrize_algorithms
def test_failed_save_preserves_existing_file(algorithm, tmp_path, monkeypatch):
    model = build_model(algorithm)
    model.save(tmp_path / "model")
    valid_bytes = (tmp_path / "model.zip").read_bytes()
    model.learn(25).lock = threading.Lock()
    with pytest.raises(TypeError, match="pickle"):
        model.save(tmp_path / "model")

    def raise_disk_full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        model.save(tmp_path / "model", exclude=["lock"])
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [valid_bytes]


@pytest.mark.skipif(os.name != "posix", reason="needs modes and links")
def test_save_preserves_symlink_and_file_mode(tmp_path):
    target, link = tmp_path / "target.zip", tmp_path / "link.zip"
    target.touch(0o600), link.symlink_to(target)
    build_model(ActorCritic).save(link)
    assert link.is_symlink() and stat.S_IMODE(target.stat().st_mode) == 0o600 and zipfile.is_zipfile(target)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")
def test_sigkill_during_save_leaves_valid_file(tmp_path):
    """A child process alternately saves two models to one path. After SIGKILL, the file contains one of them."""
    rng, path = np.random.default_rng(0), tmp_path / "model.zip"
    for algorithm in ALGORITHMS:
        models = [build_model(algorithm, seed=seed).learn(20) for seed in (0, 1)]
        models[0].save(path)
        for kill_index in range(25):
            read_fd, write_fd = os.pipe()
            if (child_pid := os.fork()) == 0:
                try:
                    if kill_index % 2:  # Serialisation dominates a save, so time half of the kills to the write.
                        original_fsync = os.fsync
                        os.fsync = lambda file: (os.write(write_fd, b"."), original_fsync(file))  # noqa: B023
                    else:
                        os.write(write_fd, b".")
                    for save_index in range(1, 1000):
                        models[save_index % 2].save(path)
                finally:
                    os._exit(1)
            os.close(write_fd)
            os.read(read_fd, 1)
            time.sleep(rng.uniform(0, 0.001 if kill_index % 2 else 0.03))
            os.kill(child_pid, signal.SIGKILL)
            assert os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]) == -signal.SIGKILL
            os.close(read_fd)
            loaded_weights = get_weights(algorithm.load(path).policy)
            assert any(np.array_equal(loaded_weights, get_weights(model.policy)) for model in models)


@parametrize_algorithms
def test_corrupt_file_raises_or_loads_unchanged(algorithm, tmp_path):
    model, path, rng = build_model(algorithm).learn(20), tmp_path / "model.zip", np.random.default_rng(0)
    valid_bytes = save_to_buffer(model).getvalue()
    for size in (0, 100, len(valid_bytes) // 2, len(valid_bytes) - 1):
        path.write_bytes(valid_bytes[:size])
        with pytest.raises(ValueError, match=r"model\.zip is damaged"):
            algorithm.load(path)
    for offset in [*rng.integers(len(valid_bytes), size=15), *(len(valid_bytes) - rng.integers(1, 450, size=15))]:
        path.write_bytes(valid_bytes[:offset] + bytes([valid_bytes[offset] ^ 0xFF]) + valid_bytes[offset + 1 :])
        try:
            loaded = algorithm.load(path)
        except ValueError as error:
            assert "model.zip" in str(error)
        else:  # The byte is unused, as in a timestamp.
            assert_same_policy(loaded.policy, model.policy)


def test_incompatible_or_missing_file_raises(tmp_path):
    with (
        zipfile.ZipFile(save_to_buffer(build_model(NPG))) as source_zip,
        zipfile.ZipFile(tmp_path / "newer.zip", "w") as target_zip,
    ):
        for name in source_zip.namelist():
            target_zip.writestr(name, "999 NPG" if name == "sb3_pg_format" else source_zip.read(name))
    with pytest.raises(ValueError, match=r"format 999, newer.*upgrade"):
        NPG.load(tmp_path / "newer")
    with pytest.raises(ValueError, match=r"NPG\.load"):
        DPG.load(save_to_buffer(build_model(NPG)))
    with pytest.raises(ValueError, match="not saved by sb3_pg"):
        NPG.load(save_to_buffer(PPO("MlpPolicy", RandomObservationEnv(), device="cpu")))
    with pytest.raises(FileNotFoundError, match="absent"):
        NPG.load(tmp_path / "absent")


def test_incompatible_replay_buffer_raises(tmp_path):
    other_action_env = RandomObservationEnv(action_space=make_box(2))
    DDPG("MlpPolicy", other_action_env, buffer_size=10, device="cpu").save_replay_buffer(tmp_path / "ddpg")
    build_variant("dpg-replay", make_dummy_vec_env(2)).save_replay_buffer(tmp_path / "two")
    for name in ("ddpg", "two"):
        with pytest.raises(ValueError, match="not a replay buffer"):
            build_variant("dpg-replay").load_replay_buffer(tmp_path / name)


@parametrize_algorithms
def test_load_with_mismatched_spaces_raises(algorithm):
    with pytest.raises(ValueError, match="Observation spaces do not match"):
        save_and_load(build_model(algorithm), RandomObservationEnv(spaces.Discrete(2)))


def test_sparse_state_is_stored_compactly_and_resumes_bitwise():
    """Traces and step-rule state have the size of the weight table, but only their nonzero entries are written."""
    tiles = dict(features=dict(kind="tiles", n_tiles=50))
    model = ActorCritic("LinearPolicy", "MountainCar-v0", policy_kwargs=tiles, seed=0).learn(50)
    table_bytes = sum(parameter.nbytes for parameter in model.policy.parameters())
    assert len(save_to_buffer(model).getvalue()) < 1.2 * table_bytes
    resumed = save_and_load(model, deepcopy(model.env), force_reset=False)
    for run in (model, resumed):
        run.learn(50, reset_num_timesteps=False)
    assert_same_policy(resumed.policy, model.policy)


def test_bounded_features_reject_observation_normalization():
    model = ActorCritic("LinearPolicy", "MountainCar-v0", policy_kwargs=dict(features="tiles"))
    env = model.env
    with pytest.raises(ValueError, match="norm_obs=False"):
        model.set_env(VecNormalize(env))
    assert model.env is env
    model.set_env(VecNormalize(env, norm_obs=False))


def test_tile_bounds_are_saved_with_weights():
    tiles = dict(kind="tiles", low=[-1, -1, -8], high=[1, 1, 8])
    model = DPG("LinearPolicy", "Pendulum-v1", policy_kwargs=dict(features=tiles), seed=0).learn(200)
    tiles.update(low=[-3, -3, -3], n_tiles=4)  # A sweep mutates the dict before it builds the next model.
    other = DPG("LinearPolicy", "Pendulum-v1", policy_kwargs=dict(features=dict(kind="tiles", low=-9, high=9)))
    other.set_parameters(save_to_buffer(model))
    observations = np.random.default_rng(0).uniform(-1, 1, (50, 3))
    for copied_model in (save_and_load(model), other):
        assert np.array_equal(copied_model.predict(observations)[0], model.predict(observations)[0])


def test_constructor_copies_array_arguments(tmp_path):
    low = np.array([-1.0, -1.0, -8.0])
    model = DPG("LinearPolicy", "Pendulum-v1", policy_kwargs={"features": {"kind": "tiles", "low": low}})
    low[:] = 5
    model.save(tmp_path / "model")
    assert DPG.load(tmp_path / "model").policy_kwargs["features"]["low"].tolist() == [-1, -1, -8]
