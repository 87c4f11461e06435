"""MADDPG, MATD3, MASAC and their kin. Copy this file and swap any part.

python recipes/off_policy.py algo=masac task=vmas/navigation
"""

from trl_marl import build
from trl_marl.config import Config
from trl_marl.learners import ActorCriticLearner


def train(config: Config) -> None:
    algo = config.algo
    env, roster = build.task(config)
    policy = build.policy(config, roster)
    critics = build.q_critics(config, roster, policy)
    actor_losses = build.actor_losses(config, policy, critics, build.estimator(config))
    learner = ActorCriticLearner(
        actor_losses,
        build.critic_losses(config, policy, critics, actor_losses),
        actor=build.descent(config, algo.lr),
        critic=build.descent(config, algo.critic_lr),
        temperature=build.descent(config, algo.temperature_lr),
        order=algo.order,
        policy_delay=algo.policy_delay,
        head_start=build.head_start(config),
        tau=algo.tau,
        target_period=algo.target_period,
        compile=config.compile is True,
    )
    collector = build.collector(config, env, policy)
    replay = build.replay(config, roster, collector, learner.replay_keys)
    epsilon = build.exploration(config)
    policy.set_epsilon(epsilon(0))

    parts = {"learner": learner, "replay": replay}
    with build.run(config, policy=policy, collector=collector, **parts) as run:
        for batch in run:
            replay.extend(batch)
            learner.observe(batch)
            if run.frames >= algo.warm_up:
                learner.set_progress(run.progress)
                run.log(learner.update(replay.sample(algo.updates)))
            policy.set_epsilon(epsilon(run.frames))


if __name__ == "__main__":
    build.main(train)
