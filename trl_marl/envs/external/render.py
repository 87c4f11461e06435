"""Get a picture out of another library's env."""

import inspect
import os
import sys
from typing import Any


def render_frame(env: Any) -> Any:
    """Ask an env for an RGB frame, whatever mode it was built with."""
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("PYGLET_HEADLESS", "1")
    inner = getattr(env, "unwrapped", env)
    if "mode" in inspect.signature(inner.render).parameters:  # the API before Gymnasium 0.26
        return inner.render(mode="rgb_array")
    inner.render_mode = "rgb_array"
    return env.render()
