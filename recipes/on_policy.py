"""MAPPO, HAPPO, COMA, A2C and their kin. Copy this file and swap any part.

python recipes/on_policy.py algo=happo task=vmas/navigation
"""

from trl_marl import build
from trl_marl.config import Config
from trl_marl.learners import OnPolicyLearner


def train(config: Config) -> None:
    algo = config.algo
    env, roster = build.task(config)
    policy = build.policy(config, roster)
    critics = build.value_critics(config, roster, policy)
    learner = OnPolicyLearner(
        build.policy_gradient_losses(config, policy),
        build.value_losses(config, roster, critics, policy),
        actor=build.actor_step(config),
        critic=build.descent(config, algo.critic_lr),
        order=algo.order,
        epochs=algo.epochs,
        critic_epochs=algo.critic_epochs,
        minibatches=algo.minibatches,
        chunk_length=algo.chunk_length,
        normalise_advantages=algo.normalise_advantages,
        pool_advantages=algo.critic_input == "agent_state",
        compile=config.compile is True,
    )
    collector = build.collector(config, env, policy)

    with build.run(config, policy=policy, collector=collector, learner=learner) as run:
        for batch in run:
            learner.set_progress(run.progress)
            run.log(learner.update(batch))


if __name__ == "__main__":
    build.main(train)
