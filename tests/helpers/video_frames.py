"""Decode a video. ``imageio.mimread`` can leave its pipes open, which raises a ``ResourceWarning``."""

import subprocess

import imageio_ffmpeg
import numpy as np


def read_video_frames(path, frame_shape=(16, 16, 3)):
    """Return the RGB frames as an array of shape ``(frame_count, *frame_shape)``."""
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-i", str(path), "-f", "rawvideo", "-pix_fmt", "rgb24", "-"]
    pixels = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout
    return np.frombuffer(pixels, np.uint8).reshape(-1, *frame_shape)
