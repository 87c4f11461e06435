"""Find and load a scenario's file, and blame mistakes on the right line or argument."""

import ast
import importlib.util
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from trl_marl.errors import UsageError, blamed, suggest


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


class ScenarioFile:
    """The Python file of a scenario, given by its name in VMAS or by a path ending in ``.py``."""

    def __init__(self, scenario: str | Path) -> None:
        if str(scenario).endswith(".py"):
            self.path = Path(scenario).expanduser().resolve()
            if not self.path.is_file():
                raise UsageError(f"The scenario file {self.path} does not exist.")
        elif str(scenario) in (stock := _stock_files()):
            self.path = stock[str(scenario)]
        else:
            raise UsageError(f"VMAS has no scenario '{scenario}'. {suggest(str(scenario), stock)}")
        self.name = self.path.stem
        with self.blamed("cannot be read"):
            self._source = self.path.read_bytes()
            self._code = compile(self._source, str(self.path), "exec", dont_inherit=True)

    def instantiate(self) -> Any:
        """A new scenario from a new copy of the module, so that no two share its globals."""
        from vmas.simulator.scenario import BaseScenario

        module = ModuleType(f"_vmas_scenario_{self.name}")
        module.__file__ = str(self.path)
        # The file may define dataclasses, which look up their module, and import its neighbours.
        sys.modules[module.__name__] = module
        sys.path.append(str(self.path.parent))
        try:
            exec(self._code, vars(module))
        finally:
            sys.path.pop()
            del sys.modules[module.__name__]
        scenario = getattr(module, "Scenario", None)
        if not (isinstance(scenario, type) and issubclass(scenario, BaseScenario)):
            raise UsageError(
                f"{self.path} must define a class named Scenario that extends VMAS's BaseScenario."
            )
        return scenario()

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

    @contextmanager
    def checking(self, kwargs: Mapping[str, Any], reserved: list[str]) -> Iterator[None]:
        """Refuse arguments that the scenario, built inside this context, does not use."""
        nodes = list(ast.walk(ast.parse(self._source))) if kwargs else []
        if taken := [name for name in kwargs if name in reserved]:
            raise UsageError(
                f"task.kwargs.{taken[0]} is a setting of VMAS itself, not an argument of the "
                "scenario. The task's own settings, such as task.max_steps, decide it."
            )
        known = {name for node in nodes for name in _arguments_read(node)}
        unused = [] if any(map(_hands_on_arguments, nodes)) else set(kwargs) - known
        if not known and not any(map(_defines_make_world, nodes)):
            unused = []  # Inherited from another file: only VMAS's own warning can tell.
        if not unused:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "Scenario kwargs", UserWarning)
                try:
                    yield
                    return
                except UserWarning as warning:
                    unused = [name for name in kwargs if re.search(f"'{name}':", str(warning))]
                    if not unused:
                        raise
        name = sorted(unused)[0]
        raise UsageError(
            f"The scenario '{self.name}' has no argument '{name}'. {suggest(name, known - {name})}"
        )


def _defines_make_world(node: ast.AST) -> bool:
    return isinstance(node, ast.FunctionDef) and node.name == "make_world"


def _arguments_read(node: ast.AST) -> list[str]:
    """Names in ``kwargs.pop("name")``, ``kwargs["name"]`` and the signature of ``make_world``."""
    match node:
        case ast.Call(
            func=ast.Attribute(value=ast.Name("kwargs")), args=[ast.Constant(str(name)), *_]
        ):
            return [name]
        case ast.Subscript(value=ast.Name("kwargs"), slice=ast.Constant(str(name))):
            return [name]
        case ast.Compare(left=ast.Constant(str(name)), comparators=[ast.Name("kwargs")]):
            return [name]
        case ast.FunctionDef(name="make_world", args=signature):
            return [argument.arg for argument in signature.args[3:] + signature.kwonlyargs]
    return []


def _hands_on_arguments(node: ast.AST) -> bool:
    """Whether the arguments may be read under names that the file does not spell out."""
    match node:
        case ast.FunctionDef(name="make_world", args=ast.arguments(kwarg=ast.arg(name))):
            return name != "kwargs"
        case ast.Call(func=ast.Attribute(value=ast.Name("kwargs")), args=arguments):
            return not (arguments and isinstance(arguments[0], ast.Constant))
        case ast.Subscript(value=ast.Name("kwargs"), slice=key):
            return not isinstance(key, ast.Constant)
        case ast.Attribute() | ast.Compare():
            return False
    children = ast.iter_child_nodes(node)
    return any(isinstance(child, ast.Name) and child.id == "kwargs" for child in children)
