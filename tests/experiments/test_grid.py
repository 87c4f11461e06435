import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from trl_marl.config import load_config, to_data
from trl_marl.config.compose import read_config
from trl_marl.errors import UsageError
from trl_marl.experiments import plan
from trl_marl.experiments.grid import expand, parse_axes, run_name, split_values


@pytest.mark.parametrize(
    "values",
    [
        ["a", "b"],
        ["[64,64]"],
        ["[64,64]", "[32]"],
        ["[[a,b],[c]]", "null"],
        ["{x:1,y:[2,3]}", "{}"],
        ["'a,b'", '"c,]"'],
        ["['],',b]", "c"],
        [r"'it\'s,'", "b"],
        ["ann's.py", "bob's.py"],
    ],
)
def test_only_bare_commas_separate_values(values):
    assert split_values(",".join(values)) == values


def test_a_backslash_keeps_a_comma_in_the_value():
    assert split_values(r"a\,b,c") == ["a,b", "c"]


@pytest.mark.parametrize("out", ["/runs/a,b [1", "'/runs/a,b [1'"])
def test_out_is_never_an_axis(out):
    path, axes = parse_axes(["algo=a,b", f"out={out}"])
    assert (str(path), axes) == ("/runs/a,b [1", {"algo": ["a", "b"]})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["algo=a"], "needs out=DIR"),
        (["out=x", "seed=0,"], "empty value"),
        (["out=x", "seed"], "not an override"),
        (["out=x", "seed=0", "seed=1"], "given twice"),
        (["out=x", "model.hidden=[1,2"], "lacks a closing ]"),
    ],
)
def test_mistakes_are_named(overrides, message):
    with pytest.raises(UsageError, match=message):
        parse_axes(overrides)


def test_the_product_does_every_pair_before_the_next_seed():
    points = expand({"algo": ["a", "b"], "seed": ["0", "1"], "frames": ["9"]})
    assert [(p["algo"], p["seed"], p["frames"]) for p in points] == [
        ("a", "0", "9"),
        ("b", "0", "9"),
        ("a", "1", "9"),
        ("b", "1", "9"),
    ]


def names(*overrides):
    _, axes = parse_axes([*overrides, "out=x"])
    return [run_name(point, axes, int(point["seed"])) for point in expand(axes)]


def test_a_wider_or_reordered_sweep_finds_the_same_folders():
    first = names("algo=a", "task=vmas/x", "algo.lr=0.1", "frames=9", "seed=0")
    assert first == ["vmas-x_a_algo.lr=0.1_frames=9_seed0"]
    wider = names("seed=0,1", "frames=9", "algo.lr=0.1,1", "task=vmas/x", "algo=a,b", "device=cpu")
    assert len(set(wider)) == 8
    assert first[0] in wider


def test_an_operational_axis_gets_folders_of_its_own():
    assert len(set(names("algo=a", "seed=0", "threads=1,2"))) == 2


@given(st.lists(st.text("aA/.-_ é", min_size=1, max_size=3), min_size=2, max_size=30, unique=True))
def test_names_are_distinct_and_plain(values):
    axes = {"task.kwargs.x": [prefix + value for value in values for prefix in ("", "x" * 300)]}
    folders = [run_name(point, axes, 0) for point in expand(axes)]
    assert len({name.lower() for name in folders}) == 2 * len(values)
    assert all(name.isascii() and "/" not in name and len(name) < 200 for name in folders)


@pytest.mark.parametrize(("asked", "falls_back"), [("auto", True), ("true", False)])
def test_a_resumed_run_keeps_its_fallback_unless_compiling_is_demanded(tmp_path, asked, falls_back):
    words, stored = ["algo=mappo", "task=game/match"], tmp_path / "config.yaml"
    chosen = load_config([*words, "compile=true", "compile_fallback=true"])
    stored.write_text(yaml.safe_dump(to_data(chosen)))
    given = plan.operational(load_config([*words, f"compile={asked}"]))
    assert read_config(stored, [*map("=".join, given.items())]).compile_fallback is falls_back
