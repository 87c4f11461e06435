"""Find and load a scenario's class, and blame mistakes on the right line."""

import ast
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import Any

from trl_marl import user_code
from trl_marl.envs.vmas import objects
from trl_marl.envs.vmas.arguments import Arguments
from trl_marl.errors import UsageError, blamed, suggest

_SETTING = "task.scenario"

#: A scenario's class, or a function that returns a scenario or its class.
Maker = Callable[..., Any]


def vmas_folder() -> Path:
    spec = importlib.util.find_spec("vmas")
    if spec is None or spec.origin is None:
        raise UsageError("This needs the package 'vmas'. Install it with: pip install vmas")
    return Path(spec.origin).parent


def _stock_files() -> dict[str, Path]:
    files = (vmas_folder() / "scenarios").rglob("*.py")
    return {file.stem: file for file in files if not file.stem.startswith("_")}


def scenario_names() -> list[str]:
    """The scenarios that come with VMAS."""
    return sorted(_stock_files())


def source_of(scenario: str) -> str:
    """The file or module of a scenario, which is given as to ``ScenarioFile``."""
    if (file := _stock_files().get(scenario)) is None:
        return user_code.Reference.parse(scenario).source
    return ".".join(file.relative_to(vmas_folder().parent).with_suffix("").parts)


class ScenarioFile:
    """A scenario's source, given by its name in VMAS, ``FILE.py[:NAME]`` or ``module:NAME``.

    Attributes:
        modules: the user's imported modules that it refers to, which all its simulators share.
    """

    def __init__(self, scenario: str | Path) -> None:
        reference = user_code.Reference.parse(scenario)
        self._class_name = reference.name
        self._module: ModuleType | None = None
        self._package: str | None = None
        if file := reference.file:
            if not file.is_file():
                raise UsageError(f"The scenario file {file} does not exist.")
            user_code.make_importable(file)
            user_code.forget_edited(reference)
            self.path, self._package = file, _package_of(file)
        elif reference.name:
            self._module = user_code.import_source(reference, _SETTING)
            objects.OWN_PACKAGES.add(reference.source.partition(".")[0])
            with blamed(f"{_SETTING} names a module without a source file"):
                self.path = Path(inspect.getfile(self._module))
        elif reference.source in (stock := _stock_files()):
            self.path = stock[reference.source]
        else:
            raise UsageError(f"VMAS has no scenario '{scenario}'. {suggest(str(scenario), stock)}")
        self.name = self.path.stem
        with self.blamed("cannot be read"):
            self._source = user_code.read(self.path)
            self._code = compile(self._source, str(self.path), "exec", dont_inherit=True)
        self.modules: list[ModuleType] = []
        self._find_modules(load=False)

    def arguments(self, kind: Maker) -> Arguments:
        return Arguments(self.name, self._source, kind)

    def load_maker(self) -> Maker:
        """A file is run anew for each call, so that no two simulators share its globals."""
        module = self._module or self._run()
        self._find_modules(load=True)
        if inspect.isfunction(function := vars(module).get(self._class_name or "")):
            return function
        return self._choose_class(module)

    def make(self, maker: Maker, kwargs: Mapping[str, Any]) -> Any:
        from vmas.simulator.scenario import BaseScenario

        made = maker(**kwargs)
        scenario = made() if isinstance(made, type) else made
        if not isinstance(scenario, BaseScenario):
            raise UsageError(
                f"'{self._class_name}' in {self.path} returns {scenario!r:.60}. It "
                "must return a scenario, or a class that extends VMAS's BaseScenario."
            )
        return scenario

    def _find_modules(self, load: bool) -> None:
        package = self._module.__package__ if self._module else self._package
        self.modules[:] = objects.imported_modules(self._code, package, load)
        self.modules += [self._module] if self._module else []

    def _run(self) -> ModuleType:
        module = ModuleType(f"{objects.SCENARIO_MODULE}{self.name}")
        module.__file__, module.__package__ = str(self.path), self._package
        sys.modules[module.__name__] = module  # Dataclasses look up their module.
        try:
            exec(self._code, vars(module))
        finally:
            del sys.modules[module.__name__]
        return module

    def _choose_class(self, module: ModuleType) -> type:
        from vmas.simulator.scenario import BaseScenario

        found = {
            name: kind
            for name, kind in vars(module).items()
            if isinstance(kind, type) and issubclass(kind, BaseScenario)
            if kind is not BaseScenario
        }
        if name := self._class_name:
            if name not in found:
                raise UsageError(
                    f"{self.path} has no class '{name}' that extends VMAS's BaseScenario. "
                    + suggest(name, found)
                )
            return found[name]
        own = [kind for kind in dict.fromkeys(found.values()) if kind.__module__ == module.__name__]
        if (usual := found.get("Scenario")) and (
            usual in own or not any(issubclass(kind, usual) for kind in own)
        ):
            return usual  # Unless it is only imported, for the file's own class to extend.
        own = own or list(dict.fromkeys(found.values()))
        whole = [kind for kind in own if not inspect.isabstract(kind)] or own
        if len(whole) == 1:
            return whole[0]
        if not whole:
            raise UsageError(f"{self.path} defines no class that extends VMAS's BaseScenario.")
        raise UsageError(
            f"{self.path} defines several scenarios: {', '.join(x.__name__ for x in whole)}. "
            f"Choose one, as in {_SETTING}={self.path}:{whole[-1].__name__}."
        )

    def locate(self, complaint: str) -> str:
        """This file, with the last line that assigns to a variable named in ``complaint``."""
        names = re.findall(r"\.([A-Za-z_]\w*)", complaint)
        stores = [
            (getattr(node, "attr", None) or getattr(node, "id", None), node.lineno)
            for node in ast.walk(ast.parse(self._source))
            if isinstance(node, ast.Attribute | ast.Name) and isinstance(node.ctx, ast.Store)
        ]
        for name in reversed(names):
            if lines := [line for stored, line in stores if stored in (name, name.lstrip("_"))]:
                return f"{self.path}:{max(lines)}"
        return str(self.path)

    def blamed(self, what: str) -> AbstractContextManager[None]:
        return blamed(f"The scenario {what}", str(self.path))


def _package_of(file: Path) -> str | None:
    """The package that holds ``file``, so that its relative imports work."""
    packages = list(takewhile(lambda folder: (folder / "__init__.py").is_file(), file.parents))
    root = packages[-1].parent if packages else Path.cwd()
    if not file.is_relative_to(root):
        return None
    user_code.make_importable(root / file.name)
    return ".".join(file.parent.relative_to(root).parts) or None
