"""Run one throughput workload in BenchMARL, and print its speed as one line of JSON.

    PYTHON benchmarks/benchmarl_side.py mappo-navigation --iterations 5 --device cpu

BenchMARL needs an older TorchRL than ours, so PYTHON belongs to an environment of its own:

    pip install torch==2.13.0 "torchrl>=0.10,<0.12" vmas hydra-core tqdm
    pip install --no-deps benchmarl==1.5.2

`frames_per_second` leaves the first iteration out. `startup_seconds` runs from the start of this
script, imports included, to the end of the first iteration. The updates that BenchMARL makes are
counted, and the script fails if they are not the workload's.
"""

import argparse
import json
import resource
import sys
import tempfile
import time
from dataclasses import dataclass

STARTED = time.perf_counter()
STEPS = 100
WIDTH = 64


@dataclass(frozen=True)
class Workload:
    algorithm: str
    task: str
    num_envs: int
    updates: int
    minibatch: tuple[int, ...]  # (frames,), or (sequences, steps) with memory

    @property
    def recurrent(self):
        return len(self.minibatch) == 2

    @property
    def minibatch_frames(self):
        return self.minibatch[0] * (self.minibatch[1] if self.recurrent else 1)


WORKLOADS = {
    "mappo-navigation": Workload("mappo", "navigation", 256, 32, (3200,)),
    "mappo-simple_spread": Workload("mappo", "simple_spread", 256, 32, (3200,)),
    "mappo-balance": Workload("mappo", "balance", 256, 32, (3200,)),
    "maddpg-navigation": Workload("maddpg", "navigation", 32, 100, (256,)),
    "masac-navigation": Workload("masac", "navigation", 32, 100, (256,)),
    "qmix-navigation": Workload("qmix", "navigation", 32, 100, (256,)),
    "qmix-gru-navigation": Workload("qmix", "navigation", 32, 8, (32, STEPS)),
}


def make_experiment(workload, *, iterations, device, seed, folder, callback):
    from benchmarl.algorithms import algorithm_config_registry
    from benchmarl.environments import VmasTask
    from benchmarl.experiment import Experiment, ExperimentConfig
    from benchmarl.models import GruConfig, MlpConfig

    frames = workload.num_envs * STEPS
    algorithm = algorithm_config_registry[workload.algorithm].get_from_yaml()
    config = ExperimentConfig.get_from_yaml()
    config.sampling_device = config.train_device = config.buffer_device = device
    config.max_n_iters, config.max_n_frames = iterations, None
    config.evaluation = config.render = config.create_json = False
    config.loggers, config.save_folder = [], folder
    if algorithm.on_policy():
        config.on_policy_collected_frames_per_batch = frames
        config.on_policy_n_envs_per_worker = workload.num_envs
        config.on_policy_minibatch_size = workload.minibatch_frames
        config.on_policy_n_minibatch_iters = workload.updates * workload.minibatch_frames // frames
    else:
        config.off_policy_collected_frames_per_batch = frames
        config.off_policy_n_envs_per_worker = workload.num_envs
        config.off_policy_train_batch_size = workload.minibatch_frames
        config.off_policy_n_optimizer_steps = workload.updates
        # Room for the run and no more, so that an unused default does not count as its memory.
        config.off_policy_memory_size = frames * iterations

    if workload.recurrent:
        model = GruConfig.get_from_yaml()
        model.hidden_size, model.mlp_num_cells = WIDTH, [WIDTH]
    else:
        model = MlpConfig.get_from_yaml()
        model.num_cells = [WIDTH, WIDTH]
    task = VmasTask[workload.task.upper()].get_from_yaml()
    return Experiment(
        task=task,
        algorithm_config=algorithm,
        model_config=model,
        seed=seed,
        config=config,
        callbacks=[callback],
    )


def make_stopwatch(device):
    import torch
    from benchmarl.experiment.callback import Callback

    class Stopwatch(Callback):
        """Notes the shape of every minibatch, and when each iteration's updates end."""

        def __init__(self):
            super().__init__()
            self.minibatches, self.ends = [], []

        def __reduce__(self):
            # BenchMARL pickles its callbacks into the run's folder, and this class is local.
            return Callback, ()

        def on_train_step(self, batch, group):
            self.minibatches.append(tuple(batch.shape))

        def on_train_end(self, training_td, group):
            if device.startswith("cuda"):
                torch.cuda.synchronize(device)
            self.ends.append(time.perf_counter())

    return Stopwatch()


def print_networks(experiment):
    for group, optimisers in experiment.optimizers.items():
        for name, optimiser in optimisers.items():
            shapes = [list(weight.shape) for weight in optimiser.param_groups[0]["params"]]
            print(f"{group} {name}: {shapes}")


def peak_memory_mb():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--iterations", type=int, default=5, help="the first is not timed")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.iterations < 2:
        parser.error("--iterations must be at least 2, because the first is not timed")

    workload = WORKLOADS[args.workload]
    stopwatch = make_stopwatch(args.device)
    with tempfile.TemporaryDirectory() as folder:
        experiment = make_experiment(
            workload,
            iterations=args.iterations,
            device=args.device,
            seed=args.seed,
            folder=folder,
            callback=stopwatch,
        )
        print_networks(experiment)
        experiment.run()

    frames = workload.num_envs * STEPS
    if (
        stopwatch.minibatches != [workload.minibatch] * workload.updates * args.iterations
        or experiment.total_frames != frames * args.iterations
    ):
        raise SystemExit(
            f"BenchMARL collected {experiment.total_frames} frames and made "
            f"{len(stopwatch.minibatches)} updates of shapes {set(stopwatch.minibatches)} in "
            f"{args.iterations} iterations, which is not {workload}"
        )
    first, last = stopwatch.ends[0], stopwatch.ends[-1]
    result = {
        "frames_per_second": frames * (args.iterations - 1) / (last - first),
        "startup_seconds": first - STARTED,
        "peak_memory_mb": peak_memory_mb(),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
