"""An HTML page that needs no other file, with its figures and tables also kept as files."""

import base64
from html import escape
from pathlib import Path

from matplotlib.figure import Figure

from trl_marl.experiments import figures
from trl_marl.experiments.tables import Table

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; background: white;
       max-width: 68rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #d0d7de }
img { display: block; max-width: 100%; margin: 1rem 0 }
summary { cursor: pointer; color: #0969da }
.warning { background: #fff8c5; border-left: 4px solid #d4a72c; padding: .5rem 1rem }
.table { overflow-x: auto; margin: 1rem 0 }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .75rem; text-align: left; vertical-align: top }
th { border-bottom: 2px solid #1c2128 }
tr:nth-child(even) { background: #f6f8fa }
.number { text-align: right; white-space: nowrap }
</style>"""
_MANIFEST = ".files"


class Page:
    """Every method takes plain text, and escapes it."""

    def __init__(self, title: str) -> None:
        self._parts = [_HEAD, f"<title>{escape(title)}</title>", f"<h1>{escape(title)}</h1>"]
        self._files: dict[str, bytes] = {}

    def heading(self, text: str, level: int = 2) -> None:
        self._parts.append(f"<h{level}>{escape(text)}</h{level}>")

    def paragraph(self, text: str) -> None:
        self._parts.append(f"<p>{escape(text)}</p>")

    def warning(self, text: str) -> None:
        self._parts.append(f'<p class="warning">{escape(text)}</p>')

    def table(self, table: Table, folded_under: str | None = None) -> None:
        self._files[f"{table.name}.csv"] = _encode(table.csv())
        self._files[f"{table.name}.tex"] = _encode(table.latex())
        html = table.html()
        if folded_under:
            html = f"<details><summary>{escape(folded_under)}</summary>{html}</details>"
        self._parts.append(html)

    def figure(self, name: str, figure: Figure, description: str) -> None:
        for kind in ("png", "pdf"):
            self._files[f"{name}.{kind}"] = figures.render(figure, kind)
        data = base64.b64encode(self._files[f"{name}.png"]).decode()
        self._parts.append(
            f'<img alt="{escape(description)}" width="{100 * figure.get_figwidth():.0f}" '
            f'src="data:image/png;base64,{data}">'
        )

    def write(self, out: Path) -> Path:
        """Write `index.html` and the files, in place of those of an earlier report."""
        files = {**self._files, "index.html": _encode("\n".join([*self._parts, "</html>\n"]))}
        out.mkdir(parents=True, exist_ok=True)
        manifest = out / _MANIFEST
        earlier = manifest.read_text().splitlines() if manifest.exists() else []
        for path in list(out.iterdir()):
            if path.name in earlier:
                path.unlink()
        manifest.write_text("\n".join(files))
        for name, content in files.items():
            (out / name).write_bytes(content)
        return out / "index.html"


def _encode(text: str) -> bytes:
    # A folder's name need not be valid Unicode.
    return text.encode("utf-8", errors="replace")
