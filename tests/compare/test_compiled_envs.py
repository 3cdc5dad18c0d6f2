"""Compiled environments in a comparison: a notebook's class, and compiled ports of Gymnasium environments."""

import cloudpickle
import pytest

from sb3_pg.compare import compare
from sb3_pg.compare.execution.experiment import execute_job
from sb3_pg.compare.planning.plan import plan_experiments
from sb3_pg.compare.records import EvaluationConfig, TrainingJob
from sb3_pg.envs import CompiledEnv
from sb3_pg.envs.compiler.dynamics import Dynamics
from sb3_pg.zoo.config import select_entry_key

NOTEBOOK_SOURCE = """
import numpy as np
from gymnasium import spaces
from sb3_pg.envs import CompiledEnv

REWARD_SCALE = 2.0

def compute_reward(action, bonus=0.0):
    return REWARD_SCALE * action + bonus

class BinaryChoiceEnv(CompiledEnv):
    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def start(self, rng):
        return 0.5

    def transition(self, state, action, rng):
        return state, compute_reward(action), True
"""


def execute_notebook_cell(source: str) -> type[CompiledEnv]:
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return namespace["BinaryChoiceEnv"]


def get_reward_and_dynamics_type(cls):
    env = cls()
    env.reset(seed=0)
    return env.step(1)[1], type(env.compiled_dynamics())


def test_unpickled_class_reuses_compiled_code_and_edited_class_recompiles():
    cls = execute_notebook_cell(NOTEBOOK_SOURCE)
    first, transition = get_reward_and_dynamics_type(cls), cls.transition
    unpickled = cloudpickle.loads(cloudpickle.dumps(cls))
    assert unpickled.transition is not transition
    assert get_reward_and_dynamics_type(unpickled) == first
    for old, new, reward in [
        ("REWARD_SCALE = 2.0", "REWARD_SCALE = 3.0", 3),
        ("bonus=0.0", "bonus=5.0", 7),
        ("REWARD_SCALE *", "REWARD_SCALE -", 1),
    ]:
        assert get_reward_and_dynamics_type(execute_notebook_cell(NOTEBOOK_SOURCE.replace(old, new)))[0] == reward


def test_workers_run_notebook_environment(tmp_path):
    cls = execute_notebook_cell(NOTEBOOK_SOURCE)
    options = dict(n_timesteps=300, seeds=2, evaluations=1, eval_episodes=2, workers=1, verbose=0)
    runs = compare(["reinforce", "ac"], {"BinaryChoiceEnv": cls}, out=tmp_path, **options).runs
    assert runs.score.tolist() == [2.0] * 4


@pytest.mark.parametrize("algo", ["ac", "ppo"])
def test_compiled_port_uses_tuned_entry_of_gymnasium_id(algo):
    compiled_port, original = plan_experiments(
        [algo], ["sb3_pg/Pendulum-v1", "Pendulum-v1"], EvaluationConfig(100, None, 1, 1, None, None)
    )
    assert compiled_port.settings_label == original.settings_label == "tuned"
    assert compiled_port.hyperparams == original.hyperparams


def test_compiled_port_trains_and_evaluates_in_compiled_code(monkeypatch):
    (experiment,) = plan_experiments(["ac"], ["sb3_pg/CartPole-v1"], EvaluationConfig(2000, None, 2, 3, None, None))
    steps, set_action = [], Dynamics.set_action
    monkeypatch.setattr(Dynamics, "set_action", lambda *arguments: steps.append(set_action(*arguments)))
    run, _ = execute_job(cloudpickle.dumps(TrainingJob(experiment, 1)))
    assert run.steps == [0, 1000, 2000]
    assert len(steps) <= len(run.steps)  # The callback sees the step after each evaluation point.


def test_compiled_port_entry_takes_precedence_only_for_its_id():
    entries = dict.fromkeys(["default", "CartPole-v1", "sb3_pg/CartPole-v1", "sb3_pg/Pendulum-v1", "Acrobot-v1"])
    expected = {
        "sb3_pg/CartPole-v1": "sb3_pg/CartPole-v1",
        "sb3_pg/Acrobot-v1": "Acrobot-v1",
        "Pendulum-v1": "default",
        "other/Acrobot-v1": "default",
    }
    assert {name: select_entry_key(entries, name, False, "mine.yml") for name in expected} == expected
