"""PQN and PQN-VDN. Copy this file and swap any part.

python recipes/pqn.py algo=pqn_vdn task=vmas/navigation
"""

from trl_marl import build
from trl_marl.config import Config
from trl_marl.learners import PQNLearner


def train(config: Config) -> None:
    algo = config.algo
    env, roster = build.task(config)
    policy = build.policy(config, roster)
    learner = PQNLearner(
        build.pqn_losses(config, roster, policy),
        descent=build.descent(config, algo.lr),
        epochs=algo.epochs,
        minibatches=algo.minibatches,
        reward_scaler=build.reward_scaler(config, roster),
        compile=config.compile is True,
    )
    collector = build.collector(config, env, policy)
    epsilon = build.exploration(config)
    policy.set_epsilon(epsilon(0))

    with build.run(config, policy=policy, collector=collector, learner=learner) as run:
        for batch in run:
            learner.set_progress(run.progress)
            run.log(learner.update(batch))
            policy.set_epsilon(epsilon(run.frames))


if __name__ == "__main__":
    build.main(train)
