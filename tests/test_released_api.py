"""Every call and setting of an earlier release is still taken, in the same order and defaults."""

import json
from pathlib import Path

import pytest

from tests.released_api import calls, settings

RELEASES = sorted(Path(__file__).with_name("releases").glob("*.json"))


def still_takes(old, new):
    by_place = [each for each in old if each[0] not in ".*"]
    by_name = {each.lstrip(".") for each in old}
    added = [each for each in new if each.lstrip(".") not in by_name]
    return (
        new[: len(by_place)] == by_place
        and by_name <= {each.lstrip(".") for each in new}
        and all("=" in each or each[0] == "*" for each in added)
    )


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_a_release_is_still_served(release):
    released, now = json.loads(release.read_text()), calls()
    for algo, keys in settings().items():
        assert set(released.pop(algo)) <= set(keys)
    broken = {
        name: (old, now.get(name))
        for name, old in released.items()
        if name not in now or not still_takes(old, now[name])
    }
    assert len(released) > 100 and broken == {}
