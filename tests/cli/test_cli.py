"""The ``sb3-pg`` entry point: dispatch, help and error reporting."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from sb3_pg import cli

ROOT = Path(__file__).parents[2]


def run_python(*arguments, cwd):
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=cwd, capture_output=True, text=True)


def test_help_lists_every_command_without_importing_torch(tmp_path):
    result = run_python("-X", "importtime", "-m", "sb3_pg", "--help", cwd=tmp_path)
    assert result.returncode == 0
    assert all(command in result.stdout for command in cli.COMMANDS)
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "sb3_pg.cli" in imported_modules
    assert not imported_modules & {"torch", "numba", "rl_zoo3", "matplotlib"}


def test_unknown_command_is_reported_with_exit_code_2(capsys):
    with pytest.raises(SystemExit) as exit_info:
        cli.main(["trian"])
    assert exit_info.value.code == 2
    assert "'trian'" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["compare", "explain", "export", "record-video", "all-plots"])
def test_subcommand_prints_its_help(command, sb3_pg_command):
    assert f"sb3-pg {command}" in sb3_pg_command(f"{command} --help")


@pytest.mark.parametrize("command", ["train", "enjoy"])
def test_zoo_scripts_forward_their_arguments(command, monkeypatch):
    calls = []
    monkeypatch.setattr(cli, "main", calls.append)
    monkeypatch.setattr(sys, "argv", ["script.py", "--algo", "ac"])
    runpy.run_path(str(ROOT / "zoo_scripts" / f"{command}.py"), run_name="__main__")
    assert calls == [[command, "--algo", "ac"]]


def test_new_interpreter_trains_in_empty_directory(tmp_path):
    result = run_python(ROOT / "zoo_scripts" / "train.py", "--algo", "ac", "-n", "50", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "compiled" in result.stdout
    assert (tmp_path / "logs/ac/CartPole-v1_1/CartPole-v1.zip").is_file()


def test_traceback_is_hidden_for_usage_error_and_shown_for_user_code_error(sb3_pg_command):
    output = sb3_pg_command("train --algo dpg --env CartPole-v1", fails=True)
    assert "sb3-pg train: error:" in output and "Box" in output and "Traceback" not in output
    output = sb3_pg_command("train --algo ac --env StepError-v0 --gym-packages my_envs", fails=True)
    assert "Traceback" in output and "my_envs.py" in output
