"""Tiny runs with settings for single groups."""

from pathlib import Path

from tests.run.support import BATCH, NO_POOL, TINY
from trl_marl import cli

DUEL_FILE = Path(__file__).with_name("duel.py")
NETWORKS = Path(__file__).parents[1] / "modules" / "user_networks.py"
DUEL = f"task=vmas/custom task.scenario={DUEL_FILE} task.teams=[[blue],[red]] {NO_POOL}"
TEAMS = "task=game/mixed task.kwargs.teams=true"
_ROLLOUT = "epochs=1 minibatches=2"
_REPLAY = f"updates=2 warm_up={BATCH} buffer_size={3 * BATCH}"
_SIZES = {
    **dict.fromkeys(["mappo", "happo", "pqn_vdn", "mat_dec"], _ROLLOUT),
    **dict.fromkeys(["masac", "maddpg", "qmix", "iql"], _REPLAY),
    "mat": f"{_ROLLOUT} width=8",
    "coma": "",
}


def method(algo, group=None, *settings, model=None, steps=6):
    """The overrides of a small algorithm, for the whole run or for one group."""
    sizes = [f"steps={steps}", *_SIZES[algo].split()]
    if "updates" in _SIZES[algo]:
        windows = ["batch_sequences=4", "sequence_length=3", "burn_in=1"]
        sizes += windows if model in ("gru", "lstm") else ["batch_size=8"]
    elif model in ("gru", "lstm") and algo != "pqn_vdn":
        sizes.append("chunk_length=2")
    words = [f"algo={algo}", *(f"algo.{x}" for x in (*sizes, *settings))]
    words += [f"model={model}"] if model else []
    return " ".join(f"groups.{group}.{x}" if group else x for x in words)


def command(out, *settings, iterations=6):
    words = " ".join(settings).split()
    return ["train", *TINY, f"frames={iterations * BATCH}", *words, f"out={out}"]


def train(out, *settings, **options):
    assert cli.main(command(out, *settings, **options)) == 0
    return out


def refusal(argv, capsys):
    capsys.readouterr()
    assert cli.main(list(map(str, argv))) == 2
    return capsys.readouterr().err
