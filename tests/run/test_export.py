import json

import pytest
import torch

from tests.run.policies_for_deployment import lively_policy
from trl_marl.envs.games import make_game
from trl_marl.errors import RunError
from trl_marl.modules import prepare_env
from trl_marl.run import export
from trl_marl.run.plain_actor import PlainActor


def mixed(num_envs=1):
    return make_game("mixed", num_envs=num_envs, prefer=("multidiscrete", "continuous"))


def test_pt2_files_act_as_the_policy_does_at_any_batch_size(tmp_path):
    policy = lively_policy(mixed())
    written = export.export_policy(policy, tmp_path, "pt2")
    assert sorted(tmp_path.iterdir()) == written
    groups = json.loads((tmp_path / "policy.json").read_text())["groups"]
    assert groups["carriers"]["action"]["high"] == [4, 1]
    for name, group in groups.items():
        actor = torch.export.load(tmp_path / group["file"]).module()
        for num_envs in (1, 50):
            episode = prepare_env(mixed(num_envs), policy).rollout(2, policy)[name]
            carried = {key: torch.zeros_like(episode[key][:, 0]) for key in group["carried"]}
            for step in episode.unbind(1):
                inputs = {**step.to_dict(), **carried}
                action, *rest = actor(*(inputs[each["name"]] for each in group["inputs"]))
                torch.testing.assert_close(action, step["action"])
                carried = dict(zip(group["carried"], rest, strict=True))


@pytest.mark.parametrize(
    ("spoil", "output"),
    [
        (lambda inputs: {"action_mask": inputs["action_mask"] | True}, "action"),
        (lambda inputs: {"memory": inputs["memory"] * 0.99}, "(action|next_memory)"),
        (lambda inputs: {key: value[:2] for key, value in inputs.items()}, "action"),
    ],
    ids=["ignores masks", "forgets a little", "fixed batch"],
)
def test_the_check_catches_a_wrong_file(spoil, output):
    actor = PlainActor(lively_policy(mixed())["scouts"])
    export.check_against(actor, lambda inputs: actor(*inputs.values()))
    with pytest.raises(RunError, match=f"gives another '{output}'"):
        export.check_against(actor, lambda inputs: actor(*(inputs | spoil(inputs)).values()))


def test_nothing_is_written_when_the_check_fails(tmp_path, monkeypatch):
    def write_wrong(actor, file):
        file.touch()
        return lambda inputs: [output + 1 for output in actor(*inputs.values())]

    monkeypatch.setattr(export, "_write_pt2", write_wrong)
    with pytest.raises(RunError, match="No file was written"):
        export.export_policy(lively_policy(mixed()), tmp_path, "pt2")
    assert not list(tmp_path.iterdir())
