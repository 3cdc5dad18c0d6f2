"""The Zoo's commands with missing or incompatible optional packages."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from helpers.video_frames import read_video_frames
from packaging.requirements import Requirement

#: The call with which arch 7.2, a dependency of rliable, fails under pandas 3.
LEGACY_DECORATOR = """
from pandas.util._decorators import deprecate_kwarg

@deprecate_kwarg("type", "plot_type")
def plot(plot_type=None): ...
"""


@pytest.mark.parametrize(
    ("source", "is_importable"),
    [(LEGACY_DECORATOR, True), ("raise TypeError('incompatible')", False)],
    ids=["legacy decorator", "other error"],
)
def test_plot_commands_import_with_incompatible_rliable(source, is_importable, tmp_path):
    (tmp_path / "rliable").mkdir()
    for name, text in {"__init__": "", "library": source, "metrics": "", "plot_utils": ""}.items():
        (tmp_path / "rliable" / f"{name}.py").write_text(text)
    script = "import sys, sb3_pg.zoo.plots; print(sys.modules['rl_zoo3.plots.plot_from_file'].rly is not None)"
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.strip() == str(is_importable), result.stderr


def test_python_3_15_requires_a_pillow_that_has_wheels():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    specifiers = {
        item.name: item.specifier
        for item in map(Requirement, project["dependencies"])
        if item.marker is None or item.marker.evaluate({"python_version": "3.15"})
    }
    assert "moviepy" not in specifiers and "11.3" not in specifiers["pillow"]


def test_record_video_works_without_moviepy(sb3_pg_command, tmp_path):
    (tmp_path / "block_moviepy.py").write_text("import sys\nsys.modules['moviepy'] = None\n")
    arguments = "--algo ac --env Constant-v0 --gym-packages my_envs block_moviepy"
    sb3_pg_command(f"train {arguments} -n 10")
    sb3_pg_command(f"record-video {arguments} -n 6 -o videos")
    (video,) = (tmp_path / "videos").glob("*.mp4")
    assert len(read_video_frames(video)) >= 6
