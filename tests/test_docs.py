"""The docs' code runs, their commands parse, their links work and their API is the code's."""

import importlib
import re
import shlex
from pathlib import Path

import pytest

from trl_marl import cli
from trl_marl.config import load_config

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def pages_with(language):
    return pytest.mark.parametrize(
        "page", [p for p in PAGES if blocks(p, language)], ids=lambda p: p.name
    )


def save_named_blocks(page):
    for code in blocks(page, "python"):
        if named := re.match(r"# (\w+\.py)\n", code):
            with open(named[1], "a") as file:  # Blocks of one name are one file.
                file.write(code)
    for code in blocks(page, "yaml"):
        if named := re.search(r"^# ([\w/-]+\.yaml)$", code, re.M):
            Path(named[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(named[1]).write_text(code)


@pages_with("python")
def test_the_python_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    save_named_blocks(page)
    namespace = {"__name__": "docs"}
    for code in blocks(page, "python"):
        exec(compile(code, page.name, "exec"), namespace)
    assert len(namespace) > 2


@pages_with("bash")
def test_the_commands_parse(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_named_blocks(page)
    for line in "".join(blocks(page, "bash")).replace("\\\n", " ").splitlines():
        program, *words = shlex.split(line, comments=True) or [""]
        if program == "python" and words[0].endswith(".py"):
            assert (ROOT / words[0]).exists() or Path(words[0]).exists()
        if program.endswith("trl-marl"):
            arguments = cli.build_parser().parse_args(words)
            if arguments.command == "train" and not arguments.config:
                assert load_config(arguments.overrides).algo.name


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere_and_tables_are_filled(page):
    text = page.read_text()
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", text)
    assert [target for target in targets if not (page.parent / target).exists()] == []
    assert re.findall(r"<!-- ([\w-]+) -->\s*<!-- /", text) == []


def test_the_tutorial_builds_the_example():
    pieces = blocks(ROOT / "docs" / "own-method.md", "python")[:3]
    built = "\n\n".join(code.removeprefix("# attention_ppo.py\n") for code in pieces)
    assert (ROOT / "examples" / "attention_ppo.py").read_text().endswith(f'"""\n\n{built}')


def test_the_readme_lists_every_page():
    assert [p.name for p in PAGES[1:] if f"(docs/{p.name})" not in PAGES[0].read_text()] == []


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
