import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image, ImageSequence

from tests.envs.external.family import Relay
from tests.run.policies_for_deployment import lively_policy
from trl_marl.envs.external import make_external_env
from trl_marl.errors import UsageError
from trl_marl.run.render import play_frames, write_video

# Relay draws step t as a flat grey of 60 t.
GREYS = [0, 60, 120, 180] * 2


def frames(max_steps=99):
    env = make_external_env("pettingzoo", "custom", factory=Relay)
    return play_frames(env, lively_policy(env), episodes=2, max_steps=max_steps)


def test_a_gif_has_every_state_of_every_episode(tmp_path):
    write_video(frames(), tmp_path / "new" / "film.gif", fps=10)
    with Image.open(tmp_path / "new" / "film.gif") as gif:
        greys = [np.mean(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif)]
        assert (gif.size, gif.info["duration"]) == ((23, 17), 100)
    assert greys == pytest.approx(GREYS, abs=1)


def test_an_mp4_has_them_too_with_even_sides(tmp_path):
    write_video(frames(), tmp_path / "film.mp4", fps=10)
    facts, *decoded = imageio_ffmpeg.read_frames(str(tmp_path / "film.mp4"))
    assert (facts["size"], facts["fps"]) == ((24, 18), 10)
    assert [np.frombuffer(frame, np.uint8).mean() for frame in decoded] == pytest.approx(
        GREYS, abs=4
    )


def test_long_episodes_are_cut():
    assert [frame[0, 0, 0] for frame in frames(max_steps=1)] == [0, 60, 0, 60]


def test_a_failure_keeps_the_old_file(tmp_path):
    def broken():
        yield from frames()
        raise UsageError("no picture")

    (tmp_path / "film.gif").write_text("old")
    with pytest.raises(UsageError, match="no picture"):
        write_video(broken(), tmp_path / "film.gif", fps=10)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_bad_target_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"\.gif or \.mp4"):
        write_video(frames(), tmp_path / "film.avi", fps=10)
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="Cannot write"):
        write_video(frames(), tmp_path / "file" / "film.gif", fps=10)
