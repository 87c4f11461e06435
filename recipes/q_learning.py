"""IQL, VDN, QMIX, QPLEX, weighted QMIX and QTRAN. Copy this file and swap any part.

python recipes/q_learning.py algo=qmix task=vmas/navigation model=gru
"""

from trl_marl import build
from trl_marl.config import Config
from trl_marl.learners import QLearner


def train(config: Config) -> None:
    algo = config.algo
    env, roster = build.task(config)
    policy = build.policy(config, roster)
    view = build.mixer_view(config, env, roster)
    mixers = build.mixers(config, roster, policy, view)
    learner = QLearner(
        build.q_losses(config, roster, policy, mixers, view),
        descent=build.descent(config, algo.lr),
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
