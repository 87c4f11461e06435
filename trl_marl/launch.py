"""Start or resume a run through a recipe, from ``trl-marl`` or from the recipe's own script."""

import inspect
import logging
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, NoReturn

import torch

from trl_marl import user_code
from trl_marl.config import Config, load_config, usage
from trl_marl.config.by_group import has_lineup
from trl_marl.config.code import CODE_SETTINGS, named_code
from trl_marl.config.convert import settings_of
from trl_marl.config.families import FAMILIES, family_of
from trl_marl.config.schema import OPERATIONAL
from trl_marl.config.stored import as_typed, changes_since_start, open_run
from trl_marl.config.text import read_yaml
from trl_marl.errors import UsageError, blamed
from trl_marl.run import console, folder
from trl_marl.run.callback import OnRow
from trl_marl.run.checkpoints import Checkpoints
from trl_marl.run.seeds import Generators
from trl_marl.user_code import Reference

logger = logging.getLogger(__name__)

Recipe = Callable[[Config], None]

# The settings that leave a checkpoint's shapes and meaning as they are.
CHANGEABLE_ON_RESUME = (
    "frames",
    *OPERATIONAL,
    *CODE_SETTINGS,
    "algo.buffer_storage",
    "algo.buffer_folder",
)


class Built(BaseException):
    """What ``build.run`` raises in a rehearsal, past any ``except Exception`` of the recipe's."""

    def __init__(self, policy: Any, collector: Any, parts: dict[str, Any]) -> None:
        self.policy, self.collector, self.parts = policy, collector, parts


def main(recipe: Recipe, argv: Sequence[str] | None = None) -> NoReturn:
    """Run a recipe as a script, with the arguments and exit statuses of ``trl-marl train``.

    Args:
        recipe: the function ``train(config)``.
        argv: the arguments, among which may be ``--resume RUN``; by default the process's.
    """
    if user_code.is_being_imported(inspect.getfile(recipe)):
        raise UsageError(
            f"{inspect.getfile(recipe)} calls build.main when it is imported. Put that call under "
            '`if __name__ == "__main__":`.'
        )
    parser = console.Parser(description="Train with this recipe.")
    console.add_train_arguments(parser)
    parser.add_argument("--resume", metavar="RUN", help="continue a run of this recipe")

    def command() -> None:
        arguments = parser.parse_args(argv)
        if arguments.resume is None:
            train(arguments.overrides, arguments.config, recipe, None, arguments.may_continue)
        elif arguments.config is None:
            resume(arguments.resume, arguments.overrides, recipe)
        else:
            raise UsageError("--resume reads the run's own config. Leave out --config.")

    sys.exit(console.run_command(command))


def train(
    overrides: Sequence[str],
    file: str | None = None,
    recipe: Recipe | None = None,
    callback: OnRow | None = None,
    may_continue: bool = False,
) -> Config:
    """Start a run with ``recipe``, or else with the one that its algorithm names.

    Args:
        may_continue: resume it, if ``out`` holds it already.
    """
    config = load_config(overrides, file)
    config.callback, config.typed = callback, as_typed(overrides, file)
    if may_continue and not config.out:
        raise UsageError("--continue needs out=DIR, the folder in which it looks for the run.")
    if may_continue and folder.status(out := str(config.out)) != "absent":
        return resume(
            out, changes_since_start(Path(out), config.typed), recipe, callback, config.typed
        )
    stored = Path(file or "").expanduser()
    is_a_runs = stored.name == folder.CONFIG and stored.with_name(folder.RECORD).exists()
    script = is_a_runs and folder.read_record(stored.parent).get("script")
    if script and recipe is None and config.recipe is None:
        raise UsageError(
            f"{file} was trained by a recipe of its own. Use that: python {script} --config {file}"
        )
    start(config, recipe)
    return config


def resume(
    run: str,
    overrides: Sequence[str] = (),
    recipe: Recipe | None = None,
    callback: OnRow | None = None,
    typed: dict[str, str] | None = None,
) -> Config:
    """Continue a run from its newest whole checkpoint."""
    config = open_run(run, overrides, CHANGEABLE_ON_RESUME, resuming=True)
    config.callback, config.typed = callback, typed
    path = Path(str(config.out))
    record = folder.read_record(path)
    if config.script and recipe is None and config.recipe is None:
        raise UsageError(
            f"{run} was trained by a recipe of its own. Continue it with that: "
            f"python {config.script} --resume {run}, or trl-marl resume {run} "
            f"recipe={config.script}"
        )
    finished = record["status"] == "finished"
    # A policy is written only after a checkpoint, and starting again would remove it.
    if (finished or (path / folder.POLICY).exists()) and not Checkpoints(path).newest_first():
        raise UsageError(
            f"The checkpoints of {run} are gone, so it cannot go on. Restore them, or start a new "
            f"run from its policy with init_from={run}."
        )
    if finished and str(config.frames) == read_yaml(path / folder.CONFIG).get("frames"):
        logger.info("%s has finished. To train it further, add frames=N.", run)
    start(config, recipe)
    return config


def start(config: Config, recipe: Recipe | None = None) -> None:
    """Call the recipe of a loaded config. Afterwards ``config.out`` is the run folder."""
    _settle_script(config, recipe)
    with user_code.held(map(Reference.parse, named_code(config).values())):
        _train(config, recipe)
    usage.check_options_after_run(config)


def _train(config: Config, recipe: Recipe | None = None) -> None:
    def call(share: Config) -> None:
        is_given = recipe and (share.algo.name, share.recipe) == (config.algo.name, config.recipe)
        _call(recipe if recipe and is_given else recipe_of(share), share)

    if has_lineup(config):
        user_code.load("trl_marl.build.lineup:train", "A lineup")(config, call)
    else:
        call(config)


def rehearse(config: Config) -> Built:
    """Run a config's recipe as far as ``build.run``, and give what it has built by then.

    Nothing is compiled or written, and threads and random streams are left as they were. The
    config is used up: its ``auto``s are settled for the rehearsal, not for a run.
    """
    config.rehearsing, config.compile, config.task.compile = True, False, False
    config.task.workers, config.loggers = 0, []
    threads, out = torch.get_num_threads(), config.out
    with tempfile.TemporaryDirectory() as scratch, Generators(torch.device("cpu")).preserved():
        config.out = out if config.resuming else scratch
        try:
            _train(config)
        except Built as built:
            built.collector.shutdown(raise_on_error=False)
            return built
        finally:
            config.out = out
            torch.set_num_threads(threads)
    raise UsageError("The recipe never calls build.run, so there would be no run.")


def recipe_of(config: Config) -> Recipe:
    """The function that trains ``config``: the user's, or else that of the algorithm's family."""
    if own := config.recipe or config.script:
        logger.warning("Importing %s, which this run names as its recipe.", own)
        recipe: Recipe = user_code.load(own, "recipe", default="train")
        if len(inspect.signature(recipe).parameters) == 0:
            raise UsageError(f"The recipe {own} must take one argument: train(config).")
        return recipe
    named = family_of(config.algo).recipe
    return named if callable(named) else user_code.load(named, "A family's recipe")


def _settle_script(config: Config, recipe: Recipe | None) -> None:
    """Record a recipe that is run as a script, and refuse one that the config contradicts."""
    config.script = None
    if recipe is None:
        return
    script = Path(inspect.getfile(recipe)).resolve()
    if config.recipe:
        if Reference.parse(config.recipe).file != script:
            raise UsageError(
                f"The config has recipe={config.recipe}, but {script.name} is running. Use "
                f"`trl-marl`, or set recipe={script}."
            )
    elif not _is_ours(script):
        config.script = str(script)
    elif script.stem != (family := config.algo.recipe):
        source = f"recipes/{family}.py" if family in FAMILIES else family
        raise UsageError(
            f"algo={config.algo.name} is trained by {source}, not by {script.name}. Run that "
            "recipe, or `trl-marl train`."
        )


def _call(recipe: Recipe, config: Config) -> None:
    try:
        recipe(config)
    except Exception as error:
        name = getattr(error, "name", "") if getattr(error, "obj", None) is config.algo else ""
        if fit := [key for key, family in FAMILIES.items() if name in settings_of(family.config)]:
            raise UsageError(
                f"The recipe needs algo.{name}, which algo={config.algo.name} does not have. "
                f"Choose an algorithm of the family {' or '.join(fit)}; see `trl-marl list`."
            ) from None
        # A slip in the recipe's own lines needs no traceback, until there is a run to debug.
        file = str(Reference.parse(config.recipe or "").file)
        started = config.out and Path(config.out, folder.RECORD).exists() and not config.rehearsing
        if started or traceback.extract_tb(error.__traceback__)[-1].filename != file:
            raise
        with blamed("The recipe fails", file):
            raise


def _is_ours(script: Path) -> bool:
    """By content: a clone's recipe is still ours when the package is installed elsewhere."""
    if script.stem not in FAMILIES or not script.is_file():
        return False
    return script.read_bytes() == (files("trl_marl.recipes") / script.name).read_bytes()
