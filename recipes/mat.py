"""The Multi-Agent Transformer and MAT-Dec. Copy this file and swap any part.

python recipes/mat.py algo=mat task=vmas/navigation
"""

from trl_marl import build
from trl_marl.config import Config
from trl_marl.learners import JointLearner


def train(config: Config) -> None:
    algo = config.algo
    env, roster = build.task(config)
    policy, critics = build.transformers(config, roster)
    learner = JointLearner(
        build.policy_gradient_losses(config, policy),
        build.value_losses(config, roster, critics),
        descent=build.descent(config, algo.lr),
        epochs=algo.epochs,
        minibatches=algo.minibatches,
        chunk_length=algo.chunk_length,
        normalise_advantages=algo.normalise_advantages,
        compile=config.compile is True,
    )
    collector = build.collector(config, env, policy)

    with build.run(config, policy=policy, collector=collector, learner=learner) as run:
        for batch in run:
            learner.set_progress(run.progress)
            run.log(learner.update(batch))


if __name__ == "__main__":
    build.main(train)
