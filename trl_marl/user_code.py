"""Import what a setting names as ``FILE.py:NAME`` or ``module:NAME``, and tell whose code it is."""

import ast
import hashlib
import importlib
import importlib.util
import os
import site
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from trl_marl.errors import UsageError, blamed, suggest

_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_LIBRARY_FOLDERS = ("<", *(f"{folder}{os.sep}" for folder in _FOLDERS))
# These are libraries wherever they lie, as on a cluster that puts packages on PYTHONPATH.
_LIBRARIES = ("torch", "torchrl", "tensordict", "numpy", "vmas", "gym", "gymnasium", "trl_marl")

_added_folders: set[str] = set()  # What we put on `sys.path`.
_last_seen: dict[str, tuple[Path, bytes]] = {}  # The user's modules, as they were last imported.
_held: dict[Path, bytes] = {}  # The files of the runs in progress, as they were at their start.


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
    """Import the file or module. One import serves all callers, until its code changes."""
    file = reference.file
    if file and not file.is_file():
        raise UsageError(f"{setting} names the file {file}, which does not exist.")
    make_importable(file)
    if file not in _held:
        forget_edited(reference)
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
    for folder in map(str, [Path.cwd(), file.parent] if file else [Path.cwd()]):
        if folder in sys.path and folder not in _added_folders:
            continue
        # After the libraries, but before the folders of earlier files, which may have namesakes.
        _added_folders.add(folder)
        sys.path[:] = [entry for entry in sys.path if entry != folder]
        ours = (index for index, entry in enumerate(sys.path) if entry in _added_folders)
        sys.path.insert(next(ours, len(sys.path)), folder)


def is_being_imported(file: str) -> bool:
    """Whether the caller runs at the top level of ``file``, as a setting makes us import it."""
    frames = traceback.walk_stack(None)
    return any(
        frame.f_code is _import_file.__code__ and str(frame.f_locals["path"]) == file
        for frame, _ in frames
    )


def is_users(module: str, file: str | None) -> bool:
    """Whether the module of this name and file is the user's own, not a library's."""
    installed = (file or "<built in>").startswith(_LIBRARY_FOLDERS)
    installed |= not {"site-packages", "dist-packages"}.isdisjoint((file or "").split(os.sep))
    return not installed and module.partition(".")[0] not in _LIBRARIES


def read(file: Path) -> bytes:
    """A source file's content; during a run, what it held when the run started."""
    return _held[file] if file in _held else file.read_bytes()


@contextmanager
def held(references: Iterable[Reference]) -> Iterator[None]:
    """Keep later edits of these files from reaching a run, whose envs are not all built at once."""
    files: set[Path] = set()
    for reference in references:
        forget_edited(reference)
        files |= set(source_files(reference).values()) - _held.keys()
    _held.update({file: file.read_bytes() for file in files})
    try:
        yield
    finally:
        for file in files:
            del _held[file]


def forget_edited(reference: Reference) -> None:
    """If the code has been edited or moved since this process imported it, import it all anew."""
    now = {name: (file, read(file)) for name, file in source_files(reference).items()}
    if reference.file and now:
        now[str(reference.file)] = now.pop("")
    if any(_last_seen.get(name, seen) != seen for name, seen in now.items()):
        stale = {str(file) for file, _ in (*now.values(), *filter(None, map(_last_seen.get, now)))}
        for name, module in list(sys.modules.items()):
            # A package without `__init__.py` has no file, but holds on to its modules too.
            file = getattr(module, "__dict__", {}).get("__file__")
            is_parent = not file and any(other.startswith(f"{name}.") for other in now)
            if name != "__main__" and (name in now or file in stale or is_parent):
                del sys.modules[name]
        for file in stale:  # Python would miss an edit that kept the size, in the same second.
            with suppress(OSError):
                os.unlink(importlib.util.cache_from_source(file))
    _last_seen.update(now)


def source_files(reference: Reference) -> dict[str, Path]:
    """The user's own files that the reference runs, by module name; a ``FILE.py`` itself is "".

    They are found from ``import`` statements, at any depth, and nothing is run.
    """
    file = reference.file
    if file and not file.is_file():
        return {}
    make_importable(file)
    importlib.invalidate_caches()
    found = {"": file} if file else {}
    wanted = list(_imports(read(file), "")) if file else [reference.source]
    while wanted:
        for name, path in _find_files(wanted.pop()):
            if name not in found and path != file:
                found[name] = path
                package = name if path.stem == "__init__" else name.rpartition(".")[0]
                wanted += _imports(read(path), package)
    return found


@lru_cache(maxsize=1024)
def _imports(source: bytes, package: str) -> tuple[str, ...]:
    """All that may be a module among what the code imports."""
    names = []
    # Code that does not parse is reported when it is imported.
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source)):
            match node:
                case ast.Import(names=aliases):
                    names += [alias.name for alias in aliases]
                case ast.ImportFrom(module=module, names=aliases, level=level):
                    parents = package.rsplit(".", level - 1)[0] if level else None
                    base = ".".join(filter(None, [parents, module]))
                    names += [f"{base}.{alias.name}".lstrip(".") for alias in aliases]
                case ast.Call(
                    func=ast.Attribute(attr="import_module")
                    | ast.Name("import_module" | "__import__"),
                    args=[ast.Constant(str(name)), *_],
                ):
                    names.append(name)
    return tuple(names)


def _find_files(name: str) -> Iterator[tuple[str, Path]]:
    """The user's files that importing ``a.b.c`` runs: those of ``a``, ``a.b`` and ``a.b.c``."""
    top, *parts = name.split(".")
    if not top.isidentifier() or top in (*_LIBRARIES, *sys.builtin_module_names, "__main__"):
        return
    if top in sys.stdlib_module_names and top in sys.modules:
        return
    spec: ModuleSpec | None = PathFinder.find_spec(top)
    with suppress(ValueError):  # An editable install has a finder of its own.
        spec = spec or importlib.util.find_spec(top)
    if spec is None:
        return
    origin = Path(spec.origin) if spec.origin else None
    folders = [Path(folder) for folder in spec.submodule_search_locations or ()]
    while not origin or is_users(top, str(origin)):
        if origin and origin.suffix == ".py" and origin.is_file():
            yield top, origin.resolve()
        if not (parts and folders):
            return
        part = parts.pop(0)
        files = (
            folder / end for folder in folders for end in (f"{part}/__init__.py", f"{part}.py")
        )
        top, origin = f"{top}.{part}", next(filter(Path.is_file, files), None)
        folders = [folder / part for folder in folders if (folder / part).is_dir()]


def _import_file(path: Path) -> ModuleType:
    source = read(path)
    name = "_user_file_" + hashlib.sha256(bytes(path) + source).hexdigest()[:16]
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
