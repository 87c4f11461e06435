"""A user's network, and a recipe's own actor, get all that a stored run offers."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests.modules import user_networks
from tests.run.support import BATCH, TINY, assert_same_run, final_state, rows
from trl_marl import build, load_numpy_policy, load_policy, make_env, prepare_env, user_code
from trl_marl.cli import main
from trl_marl.errors import UsageError
from trl_marl.modules.transfer import fit_policy
from trl_marl.team import Roster

RECIPE = Path(__file__).with_name("own_recipe.py")
SMALL = [text for text in TINY if not text.startswith("model.")] + ["actions=discrete"]
PPO = ["algo=mappo", "algo.epochs=1", "algo.minibatches=2"]


def network(name, *extra, file=user_networks.__file__):
    return [*PPO, f"model.network={file}:{name}", *extra]


def recipe(kind):
    return ["algo=vdn", f"recipe={RECIPE}", f"options.actor={kind}"]


METHODS = {
    "separate": network("Regularised", "model.share_params=false"),
    "memory": network("Lstm", "model.kwargs.width=4", "algo.chunk_length=3"),
    "masks": network("Pooled"),
    **{kind: recipe(kind) for kind in ("module", "subclass", "torchrl")},
}


def train(out, method, *extra, task="game/dying", iterations=2, status=0):
    run = [f"task={task}", f"frames={iterations * BATCH}", "algo.final_lr=1", f"out={out}"]
    assert main(["train", *SMALL, *method, *run, *extra]) == status
    return out


@pytest.mark.parametrize("name", METHODS)
def test_load_evaluate_export_start_from_and_resume(name, tmp_path, capsys):
    run = train(tmp_path / "run", METHODS[name])
    with pytest.raises(UsageError, match=r"(user_networks|own_recipe)\.py.*trust=True"):
        load_policy(run)
    state = torch.get_rng_state()
    policy = load_policy(run, trust=True)
    assert torch.equal(torch.get_rng_state(), state)
    capsys.readouterr()
    assert main(["evaluate", str(run), "--episodes", "4", "--json"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["return"] == pytest.approx(float(rows(run)[-1]["eval/return"]))
    assert "Importing" in printed.err

    env = make_env("game/dying", num_envs=3, actions="discrete")
    step = policy(prepare_env(env, policy).reset())["agents"]
    if name == "torchrl" and torch.__version__ < (2, 12):  # It cannot trace TorchRL's vmap.
        assert main(["export", str(run)]) == 2
        assert "cannot be exported" in capsys.readouterr().err
    else:
        assert main(["export", str(run)]) == 0
        inputs = json.loads((run / "export/policy.json").read_text())["groups"]["agents"]["inputs"]
        exported = torch.export.load(run / "export/agents.pt2").module()
        assert_close(exported(*(step[each["name"]] for each in inputs))[0], step["action"])
    plain = load_numpy_policy(run, trust=True)
    seen = dict(zip(plain.possible_agents, step["observation"][0].numpy(), strict=True))
    assert list(plain(seen, dict.fromkeys(seen, {})).values()) == step["action"][0].tolist()  # noqa: RUF024

    still = [f"init_from={run}", "seed=5", "algo.lr=1e-12"]
    started = train(tmp_path / "started", METHODS[name], *still, iterations=1)
    weights = (dict(x.named_parameters()) for x in (policy, load_policy(started, trust=True)))
    assert_close(*weights)
    learner = final_state(started)["learner"]
    for key in (key for key in learner if "target_policies" in key and "weight" in key):
        assert_close(learner[key], learner[key.replace("target_policies", "policies")])

    assert main(["resume", str(run), f"frames={4 * BATCH}"]) == 0
    assert_same_run(run, train(tmp_path / "whole", METHODS[name], iterations=4))


def test_a_gru_that_only_the_critic_gets_is_pointed_out(tmp_path, capsys):
    run = train(tmp_path / "run", network("Mlp", "model=gru", "algo.chunk_length=3"), iterations=1)
    assert "Only the critics get our GRU" in capsys.readouterr().err
    assert not load_policy(run, trust=True)["agents"].recurrent


def test_a_network_follows_its_file(tmp_path, capsys):
    old = Path(shutil.copy(user_networks.__file__, tmp_path / "old.py"))
    run = train(tmp_path / "run", network("Mlp", file=old))
    new = old.rename(tmp_path / "new.py")
    assert main(["export", str(run)]) == 2
    assert "model.network=FILE.py:Mlp" in capsys.readouterr().err
    assert load_policy(run, trust=True, overrides=[f"model.network={new}:Mlp"]).groups
    with pytest.raises(UsageError, match="trust=True"):
        load_policy(run, overrides=[f"model.network={new}:Mlp"])
    assert main(["evaluate", str(run), f"model.network={new}:Mlp", "--episodes", "2"]) == 0
    assert main(["resume", str(run), f"model.network={new}:Mlp", f"frames={3 * BATCH}"]) == 0
    assert load_policy(run, best=True, trust=True).groups


def test_a_recipe_that_ran_as_a_script_gives_its_policy_from_wherever_it_lies(tmp_path):
    old, run = Path(shutil.copy(RECIPE, tmp_path / "old.py")), tmp_path / "run"
    settings = ["algo=vdn", "options.actor=module", "task=game/match", "frames=1", f"out={run}"]
    with pytest.raises(SystemExit, match="0"):
        build.main(user_code.load(f"{old}:train", "recipe"), [*SMALL, *settings])
    before = load_policy(run, trust=True).state_dict()
    new = old.rename(tmp_path / "new.py")
    with pytest.raises(UsageError, match=r"recipe=FILE\.py.*a copy in.*`overrides`"):
        load_policy(run, trust=True)
    assert_close(load_policy(run, trust=True, overrides=[f"recipe={new}"]).state_dict(), before)


def test_what_a_recipe_ignores_is_refused(tmp_path, capsys):
    source = train(tmp_path / "source", recipe("module"), task="game/unlike", iterations=1)
    for extra, message in [
        ([f"model.network={user_networks.__file__}:Mlp"], "model.network has no effect"),
        ([f"init_from={source}", "frozen=[scouts]"], "policy.freeze(config.frozen)"),
        ([f"init_from={source}", "options.actor=subclass"], "Use the same network"),
    ]:
        train(tmp_path / "run", recipe("module"), *extra, task="game/unlike", status=2)
        assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (PPO, None),
        (network("Lstm", "algo.chunk_length=3"), None),
        (recipe("module"), None),
        ([*PPO, "model.agent_ids=true"], "model.agent_ids=false"),
        (network("Mlp", "model.share_params=false"), "model.share_params=true"),
        (network("Embedded"), r"offset' is \[5, 3\] here, but \[2, 3\].*number of agents"),
    ],
)
def test_another_team_size_works_if_the_weights_fit(method, message, tmp_path):
    run = train(tmp_path / "run", method, task="game/match", iterations=1)
    policy = load_policy(run, trust=True)
    small, large = (
        make_env("game/match", num_envs=16, actions="discrete", kwargs={"n_agents": size})
        for size in (2, 5)
    )
    assert fit_policy(policy, Roster.from_env(small)) is policy
    if message:
        with pytest.raises(UsageError, match=message):
            fit_policy(policy, Roster.from_env(large))
        return
    fitted, donors = fit_policy(policy, Roster.from_env(large)), [0, 1, 1, 0, 1]
    before, after = prepare_env(small, policy).reset(), prepare_env(large, fitted).reset()
    after["agents", "observation"] = before["agents", "observation"][:, donors]
    expected = policy["agents"].outputs(before, torch.tensor(donors), unroll=False)
    assert_close(fitted["agents"].outputs(after, unroll=False), expected)


def test_shared_weights_are_dealt_to_separate_replicas(tmp_path):
    source = train(tmp_path / "source", network("Mlp"), iterations=1)
    extra = [f"init_from={source}", "model.share_params=false", "algo.lr=1e-12"]
    run = train(tmp_path / "run", network("Mlp"), *extra, iterations=1)
    old, new = (load_policy(x, trust=True)["agents"].actor.network.replicas for x in (source, run))
    assert len(old) == 1 < len(new)
    for replica in new:
        assert_close(replica.state_dict(), old[0].state_dict())


def test_a_network_that_cannot_be_exported_is_named_with_its_line(tmp_path, capsys):
    file = tmp_path / "branch.py"
    file.write_text(
        "import torch\nfrom trl_marl.modules import Network\n"
        "class Branch(Network):\n"
        "    exporting = False\n"
        "    def __init__(self, spec, portable):\n"
        "        super().__init__(spec)\n"
        "        self.layer, self.portable = torch.nn.Linear(spec.inputs, spec.outputs), portable\n"
        "    def forward(self, x, memory, context):\n"
        "        return self.layer(x if self.exporting or x.sum() != 1e9 else -x)\n"
        "    def for_export(self):\n"
        "        self.exporting = self.portable\n"
        "        return self\n"
    )
    for portable, status in (("false", 2), ("true", 0)):
        method = network("Branch", f"model.kwargs.portable={portable}", file=file)
        assert main(["export", str(train(tmp_path / portable, method, iterations=1))]) == status
    assert "branch.py, line 9" in capsys.readouterr().err
