"""The policy and critics of the Multi-Agent Transformer."""

from dataclasses import replace

from trl_marl.build import policies
from trl_marl.build.policies import architecture, of_critic, placed, started, trained_teams
from trl_marl.config import Config
from trl_marl.config.families import family_of
from trl_marl.modules import (
    Policy,
    TeamDecoder,
    TeamEncoder,
    TeamPolicy,
    TransformerActor,
    TransformerCritic,
    TransformerShape,
)
from trl_marl.team import Group, Roster


def transformers(config: Config, roster: Roster) -> tuple[TeamPolicy, list[TransformerCritic]]:
    """The policy of all groups, and a critic for each trained one, in their order.

    Each team has one encoder. With ``algo.decoder`` its actors share that with its critics, and
    ``model`` is the encoder's input layer; without, ``model`` gives ordinary actors.

    Args:
        config: ``algo`` gives the transformer's sizes.
        roster: the task's groups and teams, from ``build.task``.
    """
    algo = config.algo
    shape = TransformerShape(algo.width, algo.blocks, algo.heads)
    if algo.decoder:
        layers = {team: architecture(of_critic(config, team)) for team in roster.teams}
        encoders = {x: TeamEncoder(_groups(roster, x), shape, layers[x]) for x in layers}
        decoders = {team: TeamDecoder(encoder) for team, encoder in encoders.items()}
        actors = (TransformerActor(decoders[roster.team_of(x)], roster[x]) for x in roster)
        members = [Policy(x, family_of(algo).actor(algo, x.group)[1]) for x in actors]
        policy = started(config, members)
    else:
        policy = policies.policy(config, roster)
        encoders = {}
        for team in trained_teams(roster, policy):
            layer = architecture(of_critic(config, team), critic=True)
            layer = replace(layer, previous_action=False, encoder=())
            encoders[team] = TeamEncoder(_groups(roster, team), shape, layer, "value")
    critics = (TransformerCritic(encoders[roster.team_of(x)], roster[x]) for x in policy.trained)
    teams = map(roster.team_of, policy.trained)
    return policy, [placed(of_critic(config, x), y) for x, y in zip(teams, critics, strict=True)]


def _groups(roster: Roster, team: tuple[str, ...]) -> list[Group]:
    """In the order in which they act."""
    return [group for name, group in roster.items() if name in team]
