"""The docs' code runs, their commands parse, their links work and their API is the code's."""

import dataclasses
import glob
import importlib
import re
import shlex
from pathlib import Path

import pytest

import trl_marl
from trl_marl import cli
from trl_marl.config import load_config, to_data
from trl_marl.config.schema import GroupConfig
from trl_marl.config.text import flatten

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.glob("*.md"))]
FIRST_MANUAL = sorted((ROOT / "tests" / "fixtures" / "manual1").glob("*.md"))
# What each tutorial leaves behind. The README is run as one too.
TUTORIALS = {
    ROOT / "README.md": ["runs/*/policy.pt"],
    DOCS / "quick-start.md": ["runs/first/policy.gif"],
    DOCS / "vmas.md": ["runs/chase/policy.gif"],
    DOCS / "own-method.md": ["runs/mine/policy.pt", "runs/short/policy.pt"],
    DOCS / "study.md": ["study/report/returns.tex", "episodes.csv", "transfer.png"],
}
TINY = "num_envs=2 algo.steps=10 frames=20 task.max_steps=3 eval.final_episodes=2 threads=1"
TINY += " compile=false task.compile=false"
# These commands are like those of another tutorial, so only `make test-all` runs them.
LEFT_TO_THE_SLOW_TEST = {
    "quick-start.md": r"train(?!.* out=)",
    "own-method.md": r"train(?!.* out=)|check|sweep|report|export|render",
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def each_of(pages):
    def name(page):
        return f"first-{page.name}" if page in FIRST_MANUAL else page.name

    return pytest.mark.parametrize("page", pages, ids=name)


def commands(code):
    """The program and the arguments of each line."""
    lines = (shlex.split(line, comments=True) for line in code.replace("\\\n", " ").splitlines())
    return [(words[0], words[1:]) for words in lines if words]


def is_run_elsewhere(page):
    """Whether a page is a tutorial, or an old page whose program today's page still starts with."""
    if page not in FIRST_MANUAL:
        return page in TUTORIALS
    old, today = blocks(page, "python"), DOCS / page.name
    return today.exists() and blocks(today, "python")[: len(old)] == old


def save_named_blocks(page):
    for code in blocks(page, "python"):
        if named := re.match(r"# (\w+\.py)\n", code):
            with open(named[1], "a") as file:  # Blocks of one name are one file.
                file.write(code)
    for code in blocks(page, "yaml"):
        if named := re.search(r"^# ([\w/-]+\.yaml)$", code, re.M):
            Path(named[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(named[1]).write_text(code)


@pytest.fixture
def folder(page, tmp_path, monkeypatch):
    """Work in an empty folder, with the files that the page gives."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    save_named_blocks(page)


@each_of([p for p in PAGES + FIRST_MANUAL if blocks(p, "python") and not is_run_elsewhere(p)])
def test_the_python_runs(page, folder):
    namespace = {"__name__": "docs"}
    for code in blocks(page, "python"):
        exec(compile(code, page.name, "exec"), namespace)
    assert len(namespace) > 2


@each_of([p for p in PAGES + FIRST_MANUAL if blocks(p, "bash")])
def test_the_commands_parse(page, folder):
    for program, words in commands("".join(blocks(page, "bash"))):
        if program == "python" and words[0].endswith(".py"):
            assert (ROOT / words[0]).exists() or Path(words[0]).exists()
        if program == "make":
            assert re.search(rf"^{words[0]}:", (ROOT / "Makefile").read_text(), re.M)
        if "torchrun" in (program, *words):
            program, words = "trl-marl", words[words.index("trl_marl") + 1 :]
        if program.endswith("trl-marl"):
            arguments = cli.build_parser().parse_args(words)
            if arguments.command == "train" and not arguments.config:
                assert load_config(arguments.overrides).algo.name


def shrunk(words, whole):
    """A tutorial's command as the shell would expand it, on a tiny budget."""
    words = [x for word in words for x in (glob.glob(word) if "*" in word else [word])]
    if words[0] in ("train", "sweep"):
        keys = tuple(f"{setting.partition('=')[0]}=" for setting in TINY.split())
        words = [word for word in words if not word.startswith(keys)] + TINY.split()
    if not whole:
        words = [{"seed=0,1,2": "seed=0"}.get(word, word) for word in words]
    options = {"sweep": "--workers 1", "evaluate": "--episodes 2"}
    return words + options.get(words[0], "").split()


def save_no_figure(figure, target, **options):
    if isinstance(target, str | Path):
        Path(target).touch()


def follow(page, monkeypatch, whole):
    """Run a tutorial's commands and Python in their order."""
    train, namespace = trl_marl.train, {"__name__": "docs"}
    if page.name == "README.md":
        tiny = dict(setting.split("=") for setting in TINY.split())
        monkeypatch.setattr(
            trl_marl, "train", lambda given: train([f"{k}={x}" for k, x in (given | tiny).items()])
        )
    if not whole:  # Drawing a report's figures takes longer than all the rest.
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", save_no_figure)
    left_out = None if whole else LEFT_TO_THE_SLOW_TEST.get(page.name)
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S):
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        for program, words in commands(code) if language == "bash" else ():
            if program == "trl-marl" and not (left_out and re.match(left_out, " ".join(words))):
                assert cli.main(shrunk(words, whole)) == 0, words
    assert [pattern for pattern in TUTORIALS[page] if not glob.glob(pattern)] == []


@each_of(TUTORIALS)
def test_a_tutorial_can_be_followed(page, folder, monkeypatch):
    follow(page, monkeypatch, whole=False)


@pytest.mark.slow
@each_of([DOCS / name for name in LEFT_TO_THE_SLOW_TEST])
def test_every_command_of_a_tutorial_runs(page, folder, monkeypatch):
    follow(page, monkeypatch, whole=True)


@each_of(PAGES)
def test_links_lead_somewhere_and_tables_are_filled(page):
    text = page.read_text()
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", text)
    assert [target for target in targets if not (page.parent / target).exists()] == []
    assert re.findall(r"<!-- ([\w-]+) -->\s*<!-- /", text) == []


def test_the_tutorial_builds_the_example():
    pieces = blocks(ROOT / "docs" / "own-method.md", "python")[:3]
    built = "\n\n".join(code.removeprefix("# attention_ppo.py\n") for code in pieces)
    assert (ROOT / "examples" / "attention_ppo.py").read_text().endswith(f'"""\n\n{built}')


def test_the_contents_list_every_page():
    contents = (DOCS / "contents.md").read_text()
    assert [p.name for p in DOCS.glob("*.md") if f"({p.name})" not in contents] == ["contents.md"]


@each_of(PAGES)
def test_an_example_comes_before_any_table(page):
    first = re.search(r"^(```|\|)", page.read_text(), re.M)
    assert not first or first[1] == "```"


def all_settings():
    algos = ("mappo", "mat", "maddpg", "qmix", "pqn")
    configs = (to_data(load_config([f"algo={algo}", "task=game/match"])) for algo in algos)
    return {key for config in configs for key in flatten(config)}


def test_the_site_lists_and_explains_every_setting(monkeypatch):
    monkeypatch.syspath_prepend(DOCS / "_site")
    text = importlib.import_module("settings_page").tables().partition("## What each")[0]
    rows = [line[2:-2].split(" | ") for line in text.splitlines() if line.startswith("| `")]
    listed = {row[0].strip("`"): row[1:] for row in rows}
    of_groups = {f"groups.GROUP.{field.name}" for field in dataclasses.fields(GroupConfig)}
    assert all_settings() | of_groups <= listed.keys()
    assert [key for key, (*_, comment, link) in listed.items() if not comment + link] == []
    assert listed["self_play.share"] == [
        "`0.5`",
        "number ≥&nbsp;0 and ≤&nbsp;1",
        "of a team's envs in which it meets the pool",
        "[Self-play](competition.md#self-play)",
    ]


@each_of([DOCS / "other-libraries.md", DOCS / "upgrading.md"])
def test_the_settings_that_a_page_sends_you_to_exist(page):
    text = re.sub(r"(?m)^\|[^|[]*\|", "", page.read_text())  # First cells hold the others' names.
    named = set(re.findall(r"`((?:algo|model|task|eval)\.\w+)", text))
    assert named and named - all_settings() <= {"task.kwargs"}


def test_the_api_page_lists_exactly_the_public_names():
    listed = {}
    for section in (ROOT / "docs" / "api.md").read_text().split("\n## ")[1:]:
        first_cells = "".join(re.findall(r"^\|([^|]*)\|", section, re.M))
        listed[section.split("`")[1]] = sorted(re.findall(r"`(\w+)`", first_cells))
    public = {}
    for path in (ROOT / "trl_marl").rglob("*.py"):
        if re.search(r"^__all__", path.read_text(), re.M):
            name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
            module = importlib.import_module(name)
            assert all(hasattr(module, each) for each in module.__all__)
            public[name] = sorted(module.__all__)
    assert listed == public
