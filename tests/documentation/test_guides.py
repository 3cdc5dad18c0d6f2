"""Run the code blocks of each guide, and check the results that the guide states."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

GUIDES_DIRECTORY = Path(__file__).parents[2] / "docs" / "guides"


def read_code_blocks(guide, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (GUIDES_DIRECTORY / guide).read_text("utf-8"), re.S | re.M)


@pytest.fixture
def run_guide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def execute_guide(guide):
        namespace = {"__name__": "__main__"}
        exec(compile("\n".join(read_code_blocks(guide, "python")), guide, "exec"), namespace)
        return namespace

    yield execute_guide
    sys.modules.pop("tank_controller", None)


def test_baseline_guide_writes_summary_and_documented_files(run_guide, sb3_pg_command, tmp_path):
    (command,) = read_code_blocks("baseline.md", "sh")
    # These flags reduce the budget. The last occurrence of a flag takes precedence.
    budget_flags = " --seeds 1 --tune 1 -n 400 --evaluations 1 --eval-episodes 1 --workers 1"
    sb3_pg_command(command.removeprefix("sb3-pg ") + budget_flags)
    namespace = run_guide("baseline.md")
    assert set(namespace["summary"].algo) == {"reinforce", "npg", "ppo"} and (namespace["summary"].iqm < 0).all()
    assert namespace["pairs"].probability.between(0, 1).sum() >= 3
    for file in re.findall(r"`(baseline/\S+)`", (GUIDES_DIRECTORY / "baseline.md").read_text("utf-8")):
        assert (tmp_path / file).is_file()


def test_theorem_guide_gradients_match_and_variance_decreases(run_guide):
    namespace = run_guide("theorem.md")
    assert np.abs(namespace["right"]).max() > 0.1
    np.testing.assert_allclose(namespace["left"], namespace["right"], atol=1e-4)
    full_return_variance, reward_to_go_variance, baseline_variance = (row.variance.value for row in namespace["report"])
    assert (
        0.35 < reward_to_go_variance / full_return_variance < 0.65
        and 0.65 < baseline_variance / reward_to_go_variance < 1.05
    )
    assert all(row.bias.value < 3 * row.bias.error for row in namespace["report"])
    assert namespace["returns"][-1] > namespace["returns"][0] + 1


def test_controller_guide_improves_and_exports_pi_controller(run_guide, tmp_path):
    namespace = run_guide("controller.md")
    env, expected_return = namespace["Tanks"](), 0.0
    for seed in range(100):
        (_, lower_level, target), integral = env.reset(seed=seed)[0], 0.0
        for _ in range(120):
            integral = np.clip(integral + 5 * (target - lower_level), -3000, 3000)
            (_, lower_level, _), reward, *_ = env.step(
                [np.clip(4.4 + 1.2 * (target - lower_level) + 0.002 * integral, 0, 12)]
            )
            expected_return += reward / 100
    assert namespace["before"] == pytest.approx(expected_return, rel=1e-4)
    assert namespace["after"] > 0.9 * expected_return  # The returns are costs.
    assert namespace["shipped"] == pytest.approx(namespace["after"], rel=1e-3)
    assert (tmp_path / "tanks.png").is_file()


def test_ode_guide_uses_compiled_loop_and_stabilizes_crane(run_guide, tmp_path, capsys):
    namespace = run_guide("ode.md")
    assert namespace["error"] < 1e-3 and "Stepping the environment in the compiled loop" in capsys.readouterr().out
    for states, _ in namespace["moves"].values():
        position, _, angle, _ = np.abs(states[60:]).max(axis=0)
        assert position < 0.5 and np.degrees(angle) < 2
    assert (tmp_path / "crane.png").is_file()


def test_mixed_action_example_selects_the_documented_action():
    (code,) = [block for block in read_code_blocks("../policies.md", "python") if "class Thermostat" in block]
    namespace = {}
    exec(code, namespace)
    assert namespace["action"]["mode"] == 1 and namespace["action"]["power"] == pytest.approx([0.6], abs=0.15)
