"""Config files as editors save them, and as no one should."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trl_marl.config.convert import convert
from trl_marl.config.task import TaskConfig
from trl_marl.config.text import MAX_BYTES, dump_yaml, parse_yaml, read_yaml
from trl_marl.errors import UsageError

BOMB = "a0: &a0 [x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 8)}]\n" for i in range(1, 12)
)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_encodings_and_line_ends(tmp_path, encoding, newline):
    text = "out: été  # café\neval:\n  episodes: 3\n".replace("\n", newline)
    (tmp_path / "a.yaml").write_bytes(text.encode(encoding))
    assert read_yaml(tmp_path / "a.yaml") == {"out": "été", "eval": {"episodes": "3"}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (BOMB, "aliases expanded"),
        (f"a: &a {'x' * 100_000}\nb: [*a, *a, *a]", "aliases expanded"),
        ("a: &a [*a]", "too deeply"),
        ("a: " + "[" * 100_000, "too deeply"),
        ("#" * (MAX_BYTES + 1), "256 KiB"),
        ("a: !!python/name:os.getcwd", "tag"),
        ("seed: 1\nseed: 2", "line 2: 'seed' is set twice"),
        ("eval:\n\tepisodes: 3", "line 2: not valid YAML"),
        ("eval:\u00a0\n  episodes: 3", "non-breaking"),
        ("seed=3", "key: value"),
        ("a: \x01", "not valid YAML"),
        ("a: 1\nb: é".encode("cp1252"), "line 2: not UTF-8"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_bad_files_are_refused(tmp_path, content, message):
    (tmp_path / "a.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(UsageError, match=message):
        read_yaml(tmp_path / "a.yaml")


def test_merge_keys_work_and_interpolations_stay_text():
    data = parse_yaml("a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}\nc: ${oc.env:HOME}", "text")
    assert (data["b"], data["c"]) == ({"x": "1", "y": "3"}, "${oc.env:HOME}")


TRICKY = st.sampled_from(["1e3", "null", "None", "no", "010", "[a]", "~", "", "nan", "1_0", "<<"])
TEXT = st.text("0123e.-_ :#'\"\né")
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT
VALUES = st.recursive(
    SCALARS | TRICKY,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TRICKY, inner, max_size=3),
    max_leaves=8,
)


@given(st.lists(VALUES, min_size=4))
def test_what_is_written_reads_back(values):
    text = dump_yaml({"kwargs": {"values": values}})
    found = convert(parse_yaml(text, "text"), TaskConfig, "task").kwargs["values"]
    assert repr(found) == repr(values)
