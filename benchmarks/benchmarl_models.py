"""Train BenchMARL's IPPO with one of its models, and print its speed as one line of JSON.

    PYTHON benchmarks/benchmarl_models.py gnn --iterations 3

PYTHON is the environment of benchmarl_side.py, with torch_geometric too. models_speed.py calls it.
"""

import argparse
import json
import tempfile

from benchmarl_side import make_stopwatch

NUM_ENVS, STEPS, EPOCHS, MINIBATCHES, WIDTH = 64, 100, 4, 4, 64
VIEWS = {"lstm": None, "gnn": None, "deepsets": "AsSet", "cnn": "AsPicture"}


def make_model(name):
    from benchmarl import models

    if name == "gnn":
        dense = models.MlpConfig.get_from_yaml()
        dense.num_cells = [WIDTH]
        return models.SequenceModelConfig([models.GnnConfig.get_from_yaml(), dense], [WIDTH])
    model = models.model_config_registry[name].get_from_yaml()
    if name == "lstm":
        model.hidden_size, model.mlp_num_cells = WIDTH, [WIDTH]
    if name == "deepsets":
        model.local_nn_num_cells, model.out_features_local_nn = [WIDTH], WIDTH
        model.global_nn_num_cells = [WIDTH, WIDTH]
    return model


def make_task(view):
    import spread_views
    from benchmarl.environments import VmasTask
    from torchrl.envs import VmasEnv

    task = VmasTask.SIMPLE_SPREAD.get_from_yaml()

    def get_env_fun(self, num_envs, continuous_actions, seed, device):
        options = {"categorical_actions": True, "clamp_actions": True, "seed": seed, **self.config}
        return lambda: VmasEnv(
            getattr(spread_views, view)(),
            num_envs=num_envs,
            continuous_actions=continuous_actions,
            device=device,
            **options,
        )

    if view:
        type(task).get_env_fun = get_env_fun
    return task


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=VIEWS)
    parser.add_argument("--iterations", type=int, default=3, help="the first is not timed")
    args = parser.parse_args()

    from benchmarl.algorithms import IppoConfig
    from benchmarl.experiment import Experiment, ExperimentConfig

    frames, stopwatch = NUM_ENVS * STEPS, make_stopwatch("cpu")
    config = ExperimentConfig.get_from_yaml()
    config.max_n_iters, config.max_n_frames, config.loggers = args.iterations, None, []
    config.evaluation = config.render = config.create_json = False
    config.on_policy_collected_frames_per_batch = frames
    config.on_policy_n_envs_per_worker = NUM_ENVS
    config.on_policy_minibatch_size = frames // MINIBATCHES
    config.on_policy_n_minibatch_iters = EPOCHS
    with tempfile.TemporaryDirectory() as config.save_folder:
        experiment = Experiment(
            task=make_task(VIEWS[args.model]),
            algorithm_config=IppoConfig.get_from_yaml(),
            model_config=make_model(args.model),
            seed=0,
            config=config,
            callbacks=[stopwatch],
        )
        [optimisers] = experiment.optimizers.values()
        weights = sum(x.numel() for x in optimisers["loss_critic"].param_groups[0]["params"])
        experiment.run()
    if len(stopwatch.minibatches) != EPOCHS * MINIBATCHES * args.iterations:
        raise SystemExit(f"BenchMARL made {len(stopwatch.minibatches)} updates.")
    speed = frames * (args.iterations - 1) / (stopwatch.ends[-1] - stopwatch.ends[0])
    print(json.dumps({"frames_per_second": speed, "critic_weights": weights}))


if __name__ == "__main__":
    main()
