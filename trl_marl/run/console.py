"""What ``trl-marl`` and the recipe scripts share: arguments, messages and exit statuses."""

import argparse
import json
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from trl_marl.errors import RunError, UsageError, suggest


class Interrupted(SystemExit):
    """A signal stopped the run, which is saved. The exit status is 128 plus its number."""


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one message, and takes overrides on both sides of an option."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{"allow_abbrev": False, **kwargs})

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed, rest = self.parse_known_args(args, namespace)
        for word in rest:
            if word.startswith("-") or not hasattr(parsed, "overrides"):
                hint = " (write a setting as key=value)" if hasattr(parsed, "overrides") else ""
                self.error(f"Unknown argument '{word}'{hint}")
            parsed.overrides = [*parsed.overrides, word]
        if getattr(parsed, "config_dir", None) and hasattr(parsed, "overrides"):
            parsed.overrides = [*parsed.overrides, config_dir_override(parsed.config_dir)]
        return parsed

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.choices is not None and value not in action.choices:
            advice = suggest(str(value), map(str, action.choices))
            raise UsageError(f"Unknown {action.dest} '{value}'. {advice}")


def add_overrides(parser: argparse.ArgumentParser, example: str) -> None:
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="KEY=VALUE", help=f"for example: {example}"
    )


def add_config_dir(parser: argparse.ArgumentParser) -> None:
    """The option reaches a command as an override, the setting ``config_dir``."""
    parser.add_argument(
        "--config-dir",
        metavar="DIR",
        action="append",
        default=[],
        help="your own algo/, task/, model/ and preset/ files, found before ours",
    )


def config_dir_override(folders: Sequence[str]) -> str:
    return f"config_dir={json.dumps(list(folders), ensure_ascii=False)}"


def add_train_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="YAML settings, such as a run's config")
    parser.add_argument(
        "--continue",
        dest="may_continue",
        action="store_true",
        help="if `out` holds the run already, go on with it, as a requeued job must",
    )
    add_config_dir(parser)
    add_overrides(parser, "algo=happo task=vmas/navigation frames=1e6 seed=1 out=runs/first")


def run_command(command: Callable[[], int | None]) -> int:
    """Run ``command`` with our log on stderr, and turn the errors that we foresee into a status."""
    logger = logging.getLogger("trl_marl")
    handler, level = logging.StreamHandler(sys.stderr), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    logging.getLogger("torchrl").addFilter(_is_warning)
    try:
        return command() or 0
    except (UsageError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except Interrupted as stop:
        return int(stop.code or 0)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logging.getLogger("torchrl").removeFilter(_is_warning)


def _is_warning(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.WARNING
