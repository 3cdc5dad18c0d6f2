"""A video recorder that does not use MoviePy, whose current version cannot be installed on Python 3.15."""

from contextlib import closing, suppress
from typing import Any

import imageio_ffmpeg
import numpy as np
from gymnasium.error import DependencyNotInstalled
from stable_baselines3.common.vec_env import VecVideoRecorder


class FfmpegVideoRecorder(VecVideoRecorder):
    """SB3's recorder, with the same parameters. It writes the frames directly to FFmpeg."""

    def __init__(self, *args: Any, **kwargs: Any):
        with suppress(DependencyNotInstalled):  # The import of MoviePy is the base constructor's last statement.
            super().__init__(*args, **kwargs)

    def _stop_recording(self) -> None:
        frames, self.recorded_frames, self.recording = self.recorded_frames, [], False
        if not frames:
            return
        height, width = frames[0].shape[:2]
        # H.264 with 4:2:0 chroma subsampling needs an even width and height.
        writer = imageio_ffmpeg.write_frames(
            self.video_path, (width, height), fps=self.frames_per_sec, macro_block_size=2
        )
        with closing(writer):
            writer.send(None)
            for frame in frames:
                writer.send(np.ascontiguousarray(frame[..., :3], np.uint8))
        print(f"Saved {self.video_path}")
