"""Tell which of ``task.kwargs`` a scenario reads, and which it lacks."""

import ast
import inspect
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trl_marl.errors import UsageError, suggest

_NOT_CONSUMED = "Scenario kwargs"  # how VMAS's check_kwargs_consumed starts its warning


class Arguments:
    """What a scenario's source says of its arguments.

    Attributes:
        known: the names that it spells out.
        open_ended: whether it may read others too.
    """

    def __init__(self, scenario: str, source: bytes, kind: Callable[..., Any]) -> None:
        nodes = list(ast.walk(ast.parse(source)))
        self._scenario = scenario
        self.of_constructor = _named(inspect.signature(kind).parameters.values())
        make_world = getattr(kind, "make_world", lambda: None)
        parameters = inspect.signature(make_world).parameters
        self._named = self.of_constructor | _named(list(parameters.values())[3:])
        self._kind = kind
        self.known = {name for node in nodes for name in _arguments_read(node)} | set(self._named)
        inherited = not any(map(_defines_make_world, nodes))
        self.open_ended = inherited or any(map(_hands_on_arguments, nodes))

    def check(self, given: Collection[str], reserved: Collection[str]) -> None:
        """Refuse what the source alone shows to be missing or unused."""
        for name in sorted(set(given) - self.known):
            if name in reserved:
                raise UsageError(
                    f"task.kwargs.{name} is a setting of VMAS itself, not an argument of the "
                    "scenario. The task's own settings, such as task.max_steps, decide it."
                )
            if not self.open_ended:
                raise self.unused(name)
        for name, is_required in self._named.items():
            if is_required and name not in given:
                raise self._missing(name)

    def unused(self, name: str) -> UsageError:
        if name in self.known:
            return UsageError(
                f"The scenario '{self._scenario}' does not read its argument '{name}' with these "
                f"settings. Leave out task.kwargs.{name}."
            )
        hint = suggest(name, self.known | _inherited_arguments(self._kind))
        return UsageError(f"The scenario '{self._scenario}' has no argument '{name}'. {hint}")

    @contextmanager
    def watching(self, given: Collection[str]) -> Iterator[list[str]]:
        """Around building the scenario; the list gets the names that VMAS calls unused."""
        suspects: list[str] = []
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.filterwarnings("always", _NOT_CONSUMED)
                yield suspects
        except KeyError as error:
            if error.args and error.args[0] in self.known - set(given):
                raise self._missing(error.args[0]) from error
            raise
        for each in caught:
            if str(each.message).startswith(_NOT_CONSUMED):
                suspects += [x for x in given if re.search(f"'{x}':", str(each.message))]
            else:
                warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)

    def _missing(self, name: str) -> UsageError:
        return UsageError(
            f"The scenario '{self._scenario}' needs the argument '{name}'. Set task.kwargs.{name}."
        )


def names_looked_up(kwargs: Mapping[str, Any], use: Callable[[dict[str, Any]], Any]) -> set[str]:
    """Which of ``kwargs`` are read by ``use``, wherever it hands them on."""
    found = set()

    class Name(str):
        """A dict compares its key with the one asked for, unless they are the same object."""

        __hash__ = str.__hash__

        def __eq__(self, other: object) -> bool:
            if (equal := str.__eq__(self, other)) is True:
                found.add(str(self))
            return equal

        def __deepcopy__(self, memo: Any) -> "Name":
            return self

    use({Name(name): value for name, value in kwargs.items()})
    return found


def _inherited_arguments(kind: Any) -> set[str]:
    names = set()
    for base in getattr(kind, "__mro__", ())[1:]:
        with suppress(OSError, TypeError):  # It has no source of its own.
            nodes = ast.walk(ast.parse(Path(inspect.getfile(base)).read_bytes()))
            names |= {name for node in nodes for name in _arguments_read(node)}
    return names


def _named(parameters: Any) -> dict[str, bool]:
    """Whether each parameter that can be given by name is required."""
    kinds = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return {x.name: x.default is x.empty for x in parameters if x.kind in kinds}


def _defines_make_world(node: ast.AST) -> bool:
    return isinstance(node, ast.FunctionDef) and node.name == "make_world"


def _arguments_read(node: ast.AST) -> list[str]:
    """Names in ``kwargs.pop("name")``, ``kwargs["name"]`` and ``"name" in kwargs``."""
    match node:
        case ast.Call(
            func=ast.Attribute(value=ast.Name("kwargs")), args=[ast.Constant(str(name)), *_]
        ):
            return [name]
        case ast.Subscript(value=ast.Name("kwargs"), slice=ast.Constant(str(name))):
            return [name]
        case ast.Compare(left=ast.Constant(str(name)), comparators=[ast.Name("kwargs")]):
            return [name]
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
