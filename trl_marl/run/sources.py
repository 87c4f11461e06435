"""The user's own code in a run: its hash, its copy in the folder, and whether it has changed."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trl_marl import user_code
from trl_marl.run import folder
from trl_marl.run.files import atomic_write, explain_write_errors
from trl_marl.user_code import Reference


class Source:
    """What one setting names, with the user's modules that it imports, as they are now.

    Attributes:
        paths: each file, by its place in the copy. There the imports work as they do here.
        sha256: of the code. Moving or renaming the file that the setting names keeps it.
    """

    def __init__(self, setting: str, reference: Reference) -> None:
        self.setting, self.reference = setting, reference
        files = user_code.source_files(reference)
        self.paths = {_place(module, path): path for module, path in files.items()}
        self._contents = {place: user_code.read(path) for place, path in self.paths.items()}
        by_module = {module: _sha256(user_code.read(path)) for module, path in files.items()}
        self.sha256 = _sha256(json.dumps([reference.name, by_module], sort_keys=True).encode())

    def describe(self) -> dict[str, Any]:
        """The entry in ``run.json`` and in a checkpoint."""
        return {
            "reference": self.reference.absolute(),
            "sha256": self.sha256,
            "copy": f"{folder.SOURCES}/{self.setting}-{self.sha256[:12]}",
            "files": {place: _sha256(content) for place, content in self._contents.items()},
        }

    def copy_into(self, run: Path) -> None:
        copy = run / self.describe()["copy"]
        for place, content in self._contents.items():
            with explain_write_errors(copy / place):
                (copy / place).parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(copy / place) as file:
                file.write(content)


class Sources:
    """All the user's code of a run.

    Args:
        references: what each setting names, such as ``{"task.scenario": "/home/me/robots.py"}``.
    """

    def __init__(self, references: Mapping[str, str]) -> None:
        sources = (Source(setting, Reference.parse(text)) for setting, text in references.items())
        self._sources = {source.setting: source for source in sources if source.paths}

    def __bool__(self) -> bool:
        return bool(self._sources)

    def describe(self) -> dict[str, Any]:
        return {setting: source.describe() for setting, source in self._sources.items()}

    def copy_into(self, run: Path) -> None:
        for source in self._sources.values():
            source.copy_into(run)

    def changed_since(self, described: Mapping[str, Any]) -> dict[str, list[str]]:
        """By setting, the files that differ from those that ``describe`` gave earlier."""
        changed = {}
        for setting, source in self._sources.items():
            old = described.get(setting, {})
            if source.sha256 != old.get("sha256"):
                known = set(old.get("files", {}).values())
                files = source.describe()["files"].items()
                edited = [str(source.paths[place]) for place, sha in files if sha not in known]
                changed[setting] = edited or [source.reference.absolute()]
        return changed

    def written_after(self, time: float) -> dict[str, list[str]]:
        """By setting, the files modified after ``time``: all there is to go by without a hash."""
        newer = {
            setting: [str(path) for path in source.paths.values() if os.stat(path).st_mtime > time]
            for setting, source in self._sources.items()
        }
        return {setting: files for setting, files in newer.items() if files}


def list_files(changed: Mapping[str, list[str]]) -> str:
    return ", ".join(dict.fromkeys(file for files in changed.values() for file in files))


def _place(module: str, path: Path) -> str:
    if not module:
        return path.name
    return module.replace(".", "/") + ("/__init__.py" if path.stem == "__init__" else ".py")


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
