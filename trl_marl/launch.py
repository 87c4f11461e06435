"""Start or resume a run through a recipe, from ``trl-marl`` or from the recipe's own script."""

import importlib
import inspect
import logging
import sys
from collections.abc import Callable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import NoReturn

from trl_marl import user_code
from trl_marl.config import Config, load_config
from trl_marl.config.algo import ALGO_CONFIGS
from trl_marl.config.code import CODE_SETTINGS, named_code
from trl_marl.config.stored import open_run
from trl_marl.errors import UsageError
from trl_marl.run import console, folder
from trl_marl.run.checkpoints import Checkpoints
from trl_marl.user_code import Reference

logger = logging.getLogger(__name__)

Recipe = Callable[[Config], None]

# The settings that leave a checkpoint's shapes and meaning as they are.
CHANGEABLE_ON_RESUME = (
    "frames",
    "device",
    "threads",
    "compile",
    "task.compile",
    "task.workers",
    *CODE_SETTINGS,
    "eval",
    "checkpoint",
    "loggers",
    "rank_timeout",
    "algo.buffer_storage",
    "algo.buffer_folder",
)


def main(recipe: Recipe, argv: Sequence[str] | None = None) -> NoReturn:
    """Run a recipe as a script, with the arguments and exit statuses of ``trl-marl train``."""
    parser = console.Parser(description="Train with this recipe.")
    console.add_train_arguments(parser)
    parser.add_argument("--resume", metavar="RUN", help="continue a run of this recipe")

    def command() -> None:
        arguments = parser.parse_args(argv)
        if arguments.resume is None:
            train(arguments.overrides, arguments.config, recipe)
        elif arguments.config is None:
            resume(arguments.resume, arguments.overrides, recipe)
        else:
            raise UsageError("--resume reads the run's own config. Leave out --config.")

    sys.exit(console.run_command(command))


def train(overrides: Sequence[str], file: str | None = None, recipe: Recipe | None = None) -> None:
    """Start a run with ``recipe``, or else with the one that its algorithm names."""
    config = load_config(overrides, file)
    stored = Path(file or "").expanduser()
    is_a_runs = stored.name == folder.CONFIG and stored.with_name(folder.RECORD).exists()
    if is_a_runs and recipe is None and (script := folder.read_record(stored.parent).get("script")):
        raise UsageError(
            f"{file} was trained by a recipe of its own. Use that: python {script} --config {file}"
        )
    start(config, recipe)


def resume(run: str, overrides: Sequence[str] = (), recipe: Recipe | None = None) -> None:
    """Continue a run from its newest whole checkpoint."""
    config = open_run(run, overrides, changeable=CHANGEABLE_ON_RESUME)
    config.resuming = True
    path = Path(str(config.out))
    record = folder.read_record(path)
    if record.get("script") and recipe is None:
        raise UsageError(
            f"{run} was trained by a recipe of its own. Continue it with that: "
            f"python {record['script']} --resume {run}"
        )
    finished = record["status"] == "finished"
    # A policy is written only after a checkpoint, and starting again would remove it.
    if (finished or (path / folder.POLICY).exists()) and not Checkpoints(path).newest_first():
        raise UsageError(
            f"The checkpoints of {run} are gone, so it cannot go on. Restore them, or start a new "
            f"run from its policy with init_from={run}."
        )
    if finished and config.frames == open_run(run).frames:
        logger.info("%s has finished. To train it further, add frames=N.", run)
    start(config, recipe)


def start(config: Config, recipe: Recipe | None = None) -> None:
    """Call the recipe of a loaded config. Afterwards ``config.out`` is the run folder."""
    if recipe is None:
        recipe = importlib.import_module(f"trl_marl.recipes.{config.algo.recipe}").train
    script = Path(inspect.getfile(recipe)).resolve()
    if not _is_ours(script):
        config.script = str(script)
    elif script.stem != config.algo.recipe:
        raise UsageError(
            f"algo={config.algo.name} is trained by recipes/{config.algo.recipe}.py, not by "
            f"{script.name}. Run that recipe, or `trl-marl train`."
        )
    with user_code.held(map(Reference.parse, named_code(config).values())):
        recipe(config)


def _is_ours(script: Path) -> bool:
    """By content: a clone's recipe is still ours when the package is installed elsewhere."""
    if script.stem not in ALGO_CONFIGS or not script.is_file():
        return False
    return script.read_bytes() == (files("trl_marl.recipes") / script.name).read_bytes()
