"""Write a benchmark's figures into the docs, so that none is typed by hand."""

import os
import platform
import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"


def markdown_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def hardware(device="cpu"):
    if device.startswith("cuda"):
        import torch

        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores"


def publish(page, name, text):
    """Print `text`, and put it between `<!-- name -->` and `<!-- /name -->` in a doc page."""
    print(text)
    path = DOCS / page
    before, start, rest = path.read_text().partition(f"<!-- {name} -->")
    _, end, after = rest.partition(f"<!-- /{name} -->")
    if not (start and end):
        raise SystemExit(f"{path} has no block named {name}")
    path.write_text(f"{before}{start}\n{text}\n{end}{after}")
