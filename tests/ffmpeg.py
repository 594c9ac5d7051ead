"""The ffmpeg program, as a reference decoder and a generator of test files."""

import shutil
import subprocess

import numpy as np
import pytest


def ffmpeg(*arguments):
    if not shutil.which("ffmpeg"):
        pytest.skip("needs the ffmpeg program")
    command = ["ffmpeg", "-v", "error", "-y", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, check=True).stdout


def decode_with_ffmpeg(path, indices, size):
    selection = "+".join(f"eq(n,{index})" for index in indices)
    options = "-vsync passthrough -f rawvideo -pix_fmt rgb24".split()
    raw = ffmpeg("-i", path, "-vf", f"select='{selection}'", *options, "-")
    return np.frombuffer(raw, np.uint8).reshape(-1, size[1], size[0], 3)


def write_test_pattern(path, seconds=2, *options):
    source = f"testsrc2=s=96x64:r=25:d={seconds}"
    ffmpeg("-f", "lavfi", "-i", source, "-pix_fmt", "yuv420p", *options, path)
    return str(path)
