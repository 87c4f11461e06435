"""Settings of any type that a user's family may declare."""

import enum
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trl_marl.config.convert import convert, from_data, to_data
from trl_marl.config.text import Plain, dump_yaml, parse_yaml
from trl_marl.config.types import Count
from trl_marl.errors import UsageError


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Inner:
    depth: int = 1


@dataclass
class Settings:
    needed: int
    betas: tuple[float, float] = (0.9, 0.99)
    file: Path = Path("a")
    colour: Colour = Colour.RED
    weights: dict[str, float] = field(default_factory=dict)
    even: Annotated[int, pydantic.Field(multiple_of=2)] = 2
    inner: Inner | None = None
    opaque: threading.Thread = None


def read(**texts):
    return from_data(Settings, {key: Plain(text) for key, text in texts.items()}, "algo.")


def test_they_are_read_and_written():
    found = read(needed="1e3", betas="0.5,.25", file="b", weights="{a: 1}", inner="{depth: 1e1}")
    assert found == Settings(1000, (0.5, 0.25), Path("b"), weights={"a": 1.0}, inner=Inner(10))
    data = parse_yaml(dump_yaml(to_data(found)), "text")
    del data["opaque"]
    assert from_data(Settings, data) == found


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ({"even": "3"}, "algo.even cannot be '3'. Input should be a multiple of 2"),
        ({"betas": "[1, 2, 3]"}, "algo.betas cannot be .* at most 2 items"),
        ({"colour": "blue"}, "algo.colour cannot be 'blue'. .*'red'"),
        ({"weights": "{a: b}"}, "algo.weights cannot be .*not a number"),
        ({"weights": "{a: "}, "algo.weights cannot be read: .*not valid YAML"),
        ({"inner": "{deep: 1}"}, "algo.inner cannot be"),
        ({"opaque": "1"}, "algo.opaque has the type"),
        ({"needed": "1e-999999999"}, "algo.needed must be a whole number"),
    ],
)
def test_a_wrong_value_is_named(texts, message):
    with pytest.raises(UsageError, match=message):
        read(**{"needed": "1", **texts})


def test_a_setting_without_a_default_is_asked_for():
    with pytest.raises(UsageError, match=r"Set algo\.needed=VALUE"):
        read()


@given(st.integers(-5, 2**63 - 1), st.sampled_from(["{}", "{:_}", "{}.0", "{}0e-1", " {} "]))
def test_a_count_is_exact_in_every_spelling(number, spelling):
    text = Plain(spelling.format(number))
    if number >= 1:
        assert repr(convert(text, Count, "n")) == repr(number)
    else:
        with pytest.raises(UsageError, match="n must be a whole number, at least 1"):
            convert(text, Count, "n")
