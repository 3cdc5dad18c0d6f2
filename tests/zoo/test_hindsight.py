"""The Zoo entry that uses ``HerReplayBuffer``."""

from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.save_util import load_from_pkl

from sb3_pg.compare import compare
from sb3_pg.compare.reporting import figures

FLAGS = "--algo dpg --env sb3_pg/Reach-v0"


def test_her_entry_trains_resumes_and_plays(sb3_pg_command, tmp_path):
    train_command = f"train {FLAGS} -n 130 --save-replay-buffer --eval-freq 130 -params learning_starts:50"
    assert "Success rate" in sb3_pg_command(train_command)
    sb3_pg_command(f"{train_command} -i logs/dpg/sb3_pg-Reach-v0_1/sb3_pg-Reach-v0.zip")
    buffer = load_from_pkl(tmp_path / "logs/dpg/sb3_pg-Reach-v0_2/replay_buffer.pkl")
    assert type(buffer) is HerReplayBuffer and buffer.size() == 260 and buffer.ep_length[129, 0] == 30
    assert "Success rate" in sb3_pg_command(f"enjoy {FLAGS} -n 100 --no-render")


def test_compare_runs_her_entry(tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "draw_figures", lambda *arguments: {})
    options = dict(n_timesteps=2100, seeds=1, evaluations=1, eval_episodes=1, workers=1, out=tmp_path)
    assert compare(["dpg"], ["sb3_pg/Reach-v0"], **options).summary.iqm.between(-50, 0).tolist() == [True]
