"""Film a policy in an env that can be drawn, as a GIF or an MP4."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trl_marl import keys
from trl_marl.errors import RunError, UsageError, import_extra
from trl_marl.modules import prepare_env


@torch.no_grad()
def play_frames(env: Any, policy: Any, episodes: int, max_steps: int) -> Iterator[np.ndarray]:
    """A picture of each state of each episode, the last included, from an env of batch size 1."""
    base = getattr(env, "base_env", env)
    if not hasattr(base, "draw"):
        raise UsageError("This task has no picture, so it cannot be filmed.")
    env = prepare_env(env, policy)
    for _ in range(episodes):
        data = env.reset()
        yield base.draw(0)
        for _ in range(max_steps):
            data = env.step(policy(data))
            yield base.draw(0)
            if data[keys.NEXT, keys.DONE].any():
                break
            data = env.step_mdp(data)


def write_video(frames: Iterator[np.ndarray], out: Path, fps: int) -> None:
    """Write RGB ``frames`` in the format that the file's suffix names."""
    writer = {".gif": _write_gif, ".mp4": _write_mp4}.get(out.suffix.lower())
    if writer is None:
        raise UsageError(f"--out must end in .gif or .mp4, but it is '{out}'.")
    partial = out.with_suffix(f".partial{out.suffix}")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
        try:
            writer(frames, partial, fps)
            os.replace(partial, out)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot write {out}: {error.strerror or error}.") from None


def _write_gif(frames: Iterator[np.ndarray], out: Path, fps: int) -> None:
    from PIL import Image

    images = (Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE) for frame in frames)
    next(images).save(out, save_all=True, append_images=images, duration=1000 / fps, loop=0)


def _write_mp4(frames: Iterator[np.ndarray], out: Path, fps: int) -> None:
    ffmpeg = import_extra("imageio_ffmpeg", "video")
    first = next(frames)
    height, width, _ = first.shape
    # H.264 needs even sides.
    padding = ((0, height % 2), (0, width % 2), (0, 0))
    size = (width + width % 2, height + height % 2)
    writer = ffmpeg.write_frames(str(out.absolute()), size, fps=fps, macro_block_size=2)
    writer.send(None)
    try:
        for frame in itertools.chain([first], frames):
            if frame.shape != first.shape:
                raise RunError("The env's pictures change size, which an MP4 cannot. Write a GIF.")
            writer.send(np.pad(frame, padding, mode="edge"))
    finally:
        writer.close()
