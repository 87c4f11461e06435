"""Film the policy during training, on an env of its own."""

import logging
from pathlib import Path

from trl_marl.run.evaluation import Stage
from trl_marl.run.folder import VIDEOS
from trl_marl.run.render import play_frames, write_video

logger = logging.getLogger(__name__)


class Videos:
    """Writes ``videos/FRAMES.gif`` in a run folder. Each shows the same episodes.

    Args:
        stage: with envs of one copy.
        interval: frames of training between two videos.
        max_steps: where an episode is cut if the task has not ended it.
    """

    def __init__(
        self, stage: Stage, *, interval: int, episodes: int, fps: int, max_steps: int
    ) -> None:
        self.interval = interval
        self._stage, self._episodes, self._fps, self._max_steps = stage, episodes, fps, max_steps
        self._failed = False

    def check(self) -> None:
        """Draw one picture now, so that an env that cannot be drawn fails early."""
        with self._stage.open(1, 0.0) as (_, env, policy):
            next(play_frames(env, policy, 1, 1))

    def record(self, run: Path, frames: int, progress: float) -> Path | None:
        """The new file; None once filming has failed, which does not end a run."""
        if self._failed:
            return None
        file = run / VIDEOS / f"{frames:010d}.gif"
        try:
            with self._stage.open(1, progress) as (_, env, policy):
                pictures = play_frames(env, policy, self._episodes, self._max_steps)
                write_video(pictures, file, self._fps)
        except Exception as error:
            self._failed = True
            logger.warning("Filming failed, and the run goes on without videos: %r", error)
            return None
        return file

    def close(self) -> None:
        self._stage.close()
