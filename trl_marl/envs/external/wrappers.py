"""Reach an env through the wrappers of any library."""

from typing import Any


def find_method(env: Any, name: str) -> Any:
    """The env's method of that name, or that of the outermost env within its wrappers; or None."""
    seen: list[Any] = []
    while env is not None and not any(env is other for other in seen):
        seen.append(env)
        if callable(method := getattr(env, name, None)):
            return method
        inner = (vars(env).get(key) for key in ("env", "aec_env") if hasattr(env, "__dict__"))
        env = next((each for each in inner if each is not None), getattr(env, "unwrapped", None))
    return None
