"""RGB pictures of one copy of a JaxMARL env. JaxMARL's own need a window or a whole episode."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from PIL import Image, ImageDraw

_PIXELS = 480
_ALLY, _ENEMY = (31, 119, 180), (214, 39, 40)


def battle(env: Any, state: Any) -> np.ndarray:
    """The living units, paler as they lose health."""
    kinds = state.unit_types
    health = (state.unit_health / np.asarray(env.unit_type_health)[kinds])[:, None]
    colours = np.where(state.unit_teams[:, None] == 0, _ALLY, _ENEMY)
    colours = 255 + (colours - 255) * (0.3 + 0.7 * health)
    side, alive = max(env.map_width, env.map_height), state.unit_alive
    radii = np.asarray(env.unit_type_radiuses)[kinds]
    return _discs(state.unit_positions[alive] / side, radii[alive] / side, colours[alive])


def particles(env: Any, state: Any) -> np.ndarray:
    """The square from -2 to 2, with the agents above the landmarks."""
    return _discs((state.p_pos[::-1] + 2) / 4, np.asarray(env.rad)[::-1] / 4, env.colour[::-1])


def kitchen(env: Any, state: Any) -> np.ndarray:
    from jaxmarl.viz.overcooked_v2_visualizer import OvercookedV2Visualizer

    if not hasattr(env, "visualizer"):  # Each new one would be compiled again.
        env.visualizer = OvercookedV2Visualizer()
    episode = jax.tree.map(lambda leaf: leaf[None], state)
    return np.asarray(env.visualizer.render_sequence(episode, env.agent_view_size)[0], np.uint8)


def _discs(centres: np.ndarray, radii: np.ndarray, colours: Iterable[Any]) -> np.ndarray:
    """Lengths are shares of the picture's side, and y points up."""
    image = Image.new("RGB", (_PIXELS, _PIXELS), "white")
    for (x, y), radius, colour in zip(centres, radii, colours, strict=True):
        box = np.array([x - radius, 1 - y - radius, x + radius, 1 - y + radius]) * _PIXELS
        ImageDraw.Draw(image).ellipse(box.tolist(), fill=tuple(int(shade) for shade in colour))
    return np.asarray(image)
