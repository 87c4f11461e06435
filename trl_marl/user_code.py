"""Import what a setting names as ``FILE.py:NAME`` or ``module:NAME``, and tell whose code it is."""

import hashlib
import importlib
import importlib.util
import os
import site
import sys
import sysconfig
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from trl_marl.errors import UsageError, blamed, suggest

_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_LIBRARY_FOLDERS = ("<", *(f"{folder}{os.sep}" for folder in _FOLDERS))
# These are libraries wherever they lie, as on a cluster that puts packages on PYTHONPATH.
_LIBRARIES = ("torch", "torchrl", "tensordict", "numpy", "vmas", "gym", "gymnasium", "trl_marl")


class Reference(NamedTuple):
    """A file or a module, and a name in it, which is empty if none was given."""

    source: str
    name: str

    @classmethod
    def parse(cls, text: str | Path) -> "Reference":
        source, colon, name = str(text).rpartition(":")
        return cls(source, name) if colon and not name.endswith(".py") else cls(str(text), "")

    @property
    def file(self) -> Path | None:
        """The file's full path; None for a module."""
        return Path(self.source).expanduser().resolve() if self.source.endswith(".py") else None

    @property
    def is_whole(self) -> bool:
        """Whether it is a file, with or without a name, or a module with one."""
        if self.source.endswith(".py"):
            return not self.name or self.name.isidentifier()
        return all(part.isidentifier() for part in (*self.source.split("."), self.name))

    def absolute(self) -> str:
        """The text that names the same thing from any working folder, if it is in a file."""
        source = Path(self.source).expanduser().absolute() if self.file else self.source
        return f"{source}:{self.name}" if self.name else str(source)


def load(text: str, setting: str, default: str = "") -> Any:
    """The function or class that ``text`` names; ``default`` is the name if it gives none."""
    reference = Reference.parse(text)
    if not (reference.source and (name := reference.name or default)):
        raise UsageError(f"{setting} must be FILE.py:NAME or module:NAME, not '{text}'.")
    module = import_source(reference, setting)
    if not callable(getattr(module, name, None)):
        public = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise UsageError(
            f"{reference.source} has no function or class '{name}'. {suggest(name, public)}"
        )
    return getattr(module, name)


def import_source(reference: Reference, setting: str) -> ModuleType:
    """Import the file or module. One import of a file serves all callers, until it changes."""
    file = reference.file
    if file and not file.is_file():
        raise UsageError(f"{setting} names the file {file}, which does not exist.")
    make_importable(file)
    with blamed(f"{setting} cannot be imported", str(file or "")):
        if file:
            return _import_file(file)
        try:
            return importlib.import_module(reference.source)
        except ModuleNotFoundError as error:
            raise UsageError(
                f"{setting} needs the module '{error.name}', which is not installed or not in "
                "the current folder."
            ) from None


def make_importable(file: Path | None) -> None:
    """Let imports find the modules beside ``file``, and those of the current folder."""
    for folder in map(str, [file.parent, Path.cwd()] if file else [Path.cwd()]):
        if folder not in sys.path:
            sys.path.append(folder)


def is_users(module: str, file: str | None) -> bool:
    """Whether the module of this name and file is the user's own, not a library's."""
    installed = (file or "<built in>").startswith(_LIBRARY_FOLDERS)
    return not installed and module.partition(".")[0] not in _LIBRARIES


def _import_file(path: Path) -> ModuleType:
    name = "_user_file_" + hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:16]
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
