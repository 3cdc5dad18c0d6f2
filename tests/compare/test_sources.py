"""A stored run is reused only while the code that it loaded is unchanged."""

import importlib
import json
import os
import sys
import time
from pathlib import Path

import gymnasium as gym
import pytest

import sb3_pg
from sb3_pg.compare import compare
from sb3_pg.compare.storage import sources

SMALL_OPTIONS = {"n_timesteps": 8, "seeds": 1, "evaluations": 1, "eval_episodes": 1, "workers": 1}
PROJECT_FILES = {
    "shop_envs.py": """
import gymnasium as gym
import shop_rates

class Shop(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return self.observation_space.low.copy(), {}

    def step(self, action):
        from shop_late import bonus

        return self.observation_space.low.copy(), shop_rates.WAGE * bonus.SIZE, True, False, {}

def make():
    return gym.wrappers.TransformReward(Shop(), lambda reward: 1 * reward)

gym.register("Shop-v0", "shop_envs:make")
""",
    "shop_rates.py": "WAGE = 1",
    "shop_late/bonus.py": "SIZE = 1",
}


def unload_modules():
    """Unload the user's modules, as a restart of Python would."""
    for name in [name for name in sys.modules if name.startswith("shop_")]:
        del sys.modules[name]
    gym.registry.pop("Shop-v0", None)
    importlib.invalidate_caches()


@pytest.fixture
def project(tmp_path, monkeypatch, disable_figures):
    for name, text in PROJECT_FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield tmp_path
    unload_modules()


def replace_in_file(file, old, new):
    file.write_text(file.read_text().replace(old, new))


def compute_score(project):
    return compare(["ars"], ["shop_envs:Shop-v0"], out=project / "out", **SMALL_OPTIONS).runs.score.item()


def test_each_edit_repeats_run_and_each_version_is_archived(project, capsys):
    edits = [
        ("shop_envs.py", "1 * reward", "2 * reward"),
        ("shop_rates.py", "1", "3"),
        ("shop_late/bonus.py", "1", "5"),
    ]
    scores = [compute_score(project)]
    for name, old, new in edits:
        replace_in_file(project / name, old, new)
        unload_modules()
        scores.append(compute_score(project))
    assert scores == [1, 2, 6, 30]
    assert "Changed since the stored runs: shop_late.bonus\n" in capsys.readouterr().out

    for (name, old, new), expected in zip(edits[::-1], [6, 2, 1], strict=True):
        replace_in_file(project / name, new, old)
        unload_modules()
        assert compute_score(project) == expected and "1 already done, 0 to do" in capsys.readouterr().out
    assert len(list((project / "out").rglob("run.json"))) == 4


def test_runs_of_unreloaded_code_are_not_attributed_to_edited_file(project, capsys):
    assert compute_score(project) == 1
    replace_in_file(project / "shop_rates.py", "1", "3")
    assert compute_score(project) == compute_score(project) == 1
    assert "not the code on this disk: shop_rates." in capsys.readouterr().out
    unload_modules()
    assert compute_score(project) == 3
    assert len(list((project / "out").rglob("run.json"))) == 4


def test_edit_between_import_and_first_comparison_is_detected(project, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    compiled = importlib.import_module("shop_rates").__spec__.cached
    os.utime(compiled, (time.time() - 10,) * 2)
    replace_in_file(project / "shop_rates.py", "1", "3")
    assert "shop_rates" in sources.SourceChangeDetector().find_changed(sources.stamp_loaded_modules())


def test_sb3_pg_is_stamped_by_file_and_libraries_by_version(project, capsys):
    compute_score(project)
    (record,) = (project / "out" / "code_versions").iterdir()
    stamps = json.loads(record.read_text())
    assert stamps["gymnasium"] == [f"gymnasium-{gym.__version__}", ""]
    assert Path(stamps["sb3_pg.limits"][1]) == Path(sb3_pg.__file__).with_name("limits.py")

    # Simulate a run from before a Gymnasium upgrade and an edit to sb3_pg.
    replace_in_file(record, stamps["gymnasium"][0], "gymnasium-0.1")
    replace_in_file(record, stamps["sb3_pg.limits"][0], "0123")
    compute_score(project)
    assert "1 to do\nChanged since the stored runs: gymnasium, sb3_pg.limits\n" in capsys.readouterr().out


@pytest.mark.parametrize("is_local_install", [False, True])
def test_package_installed_from_directory_is_stamped_by_file(project, is_local_install):
    info = project / "shop-1.0.dist-info"
    info.mkdir()
    (info / "RECORD").write_text("shop_rates.py,,\n")
    if is_local_install:
        (info / "direct_url.json").write_text("{}")
    importlib.import_module("shop_rates")
    stamps = sources.stamp_loaded_modules()
    replace_in_file(project / "shop_rates.py", "1", "3")
    assert ("shop_rates" in sources.SourceChangeDetector().find_changed(stamps)) == is_local_install


def test_notebook_entry_point_string_is_fingerprinted_by_value(project, monkeypatch):
    notebook = type(sys)("shop_notebook")
    monkeypatch.setitem(sys.modules, "shop_notebook", notebook)
    exec(
        PROJECT_FILES["shop_envs.py"].replace("shop_envs:", "shop_notebook:").replace("1 * ", "SCALE * "),
        vars(notebook),
    )
    for notebook.SCALE in (2, 3):
        assert compare(["ars"], ["Shop-v0"], out=project / "out", **SMALL_OPTIONS).runs.score.item() == notebook.SCALE
    monkeypatch.undo()
