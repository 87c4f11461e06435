"""MkDocs hooks. The pages are written to be read in the repository; these fit them to the site."""

import logging
import posixpath
import re
from pathlib import Path

import settings_page  # MkDocs puts this folder on the path.
from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted((ROOT / "examples").glob("*.py"))
# The files outside docs/ that are pages too.
PAGE_OF = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md"}
PAGE_OF |= {f"examples/{path.name}": f"examples/{path.stem}.md" for path in EXAMPLES}
FIRST_CELL = re.compile(r"^\|[^|]*\|", re.M)
REMOTE = re.compile(r'<(?!a )\w+ [^>]*\b(?:src|href)="((?:https?:)?//[^"]*)')

logger = logging.getLogger("mkdocs.hooks")


def on_files(files, config):
    pages = {}
    for source, page in PAGE_OF.items():
        text = (ROOT / source).read_text()
        is_code = source.endswith(".py")
        pages[page] = f"# {source}\n\n```python\n{text}```\n" if is_code else text
    for module, section in api_sections((ROOT / "docs" / "api.md").read_text())[1]:
        names = re.findall(r"`(\w+)`", "".join(FIRST_CELL.findall(section)))
        entries = "".join(f"::: {module}.{name}\n\n" for name in names)
        pages[f"api/{module}.md"] = f"# {module}\n\n{entries}"
    for page, text in pages.items():
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown, page, **_):
    name = page.file.src_uri
    if name == "settings.md":
        markdown += settings_page.tables()
    if name == "api.md":
        markdown = link_api_names(markdown)
    if name == "algorithms.md":
        page.meta["hide"] = ["toc"]  # Its table needs the width.
    folder = "" if name in PAGE_OF.values() else "docs"
    markdown = re.sub(r"(?<=\]\()(?!https?:)[^)#\s]+", lambda m: site_path(folder, m[0]), markdown)
    # Unlike GitHub, Python-Markdown needs a blank line between a comment and a table, and keeps
    # the backslash of a `\|` in code.
    markdown = re.sub(r"^<!-- /?[\w-]+ -->$", "", markdown, flags=re.M)
    return re.sub(r"`[^`\n]+`", lambda code: code[0].replace(r"\|", "|"), markdown)


def on_post_page(html, page, **_):
    for address in REMOTE.findall(html):
        logger.warning("%s loads %s from another host.", page.file.src_uri, address)


def site_path(folder, target):
    """Where a link from a file in the repository's ``folder`` leads on the site."""
    path = posixpath.normpath(posixpath.join(folder, target))
    return PAGE_OF.get(path, path.removeprefix("docs/") if path.startswith("docs/") else target)


def api_sections(text):
    """The introduction of ``api.md``, and each module's name with its section."""
    introduction, *sections = text.split("\n## ")
    return introduction, [(section.split("`")[1], section) for section in sections]


def link_api_names(text):
    def linked(module, section):
        link = rf"[`\1`](api/{module}.md#{module}.\1)"
        return FIRST_CELL.sub(lambda cell: re.sub(r"`(\w+)`", link, cell[0]), section)

    introduction, sections = api_sections(text)
    return "\n## ".join([introduction, *(linked(*section) for section in sections)])
