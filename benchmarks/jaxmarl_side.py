"""Train IPPO on JaxMARL's simple_spread, jitted whole, and print its speed as one line of JSON.

    PYTHON benchmarks/jaxmarl_side.py --iterations 5

PYTHON belongs to an environment with `pip install jaxmarl optax`. The sizes are those of the MAPPO
workloads. All iterations are one call of one XLA program, whose compilation is not timed.
"""

import argparse
import json
import math
import resource
import sys
import time
from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import jaxmarl
import optax

STEPS, EPOCHS, MINIBATCHES, HIDDEN = 100, 4, 8, (64, 64)
GAMMA, LAMBDA, CLIP, ENTROPY = 0.99, 0.9, 0.2, 0.003

ENV = jaxmarl.make("MPE_simple_spread_v3", action_type="Continuous", max_steps=STEPS)
(INPUTS,), (ACTIONS,) = ENV.observation_space("agent_0").shape, ENV.action_space("agent_0").shape


def new_network(key, outputs, gain):
    shapes = list(pairwise([INPUTS, *HIDDEN, outputs]))
    gains, keys = [2**0.5] * len(HIDDEN) + [gain], jax.random.split(key, len(shapes))
    return [
        (jax.nn.initializers.orthogonal(gain)(key, shape), jnp.zeros(shape[1]))
        for key, shape, gain in zip(keys, shapes, gains, strict=True)
    ]


def forward(layers, x):
    for weight, bias in layers[:-1]:
        x = jnp.tanh(x @ weight + bias)
    return x @ layers[-1][0] + layers[-1][1]


def log_density(noise, log_scale):
    return (-0.5 * noise**2 - log_scale - 0.5 * math.log(2 * math.pi)).sum(-1)


def rows(by_agent):
    """One row for each agent of each env."""
    return jnp.concatenate([by_agent[agent] for agent in ENV.agents])


def act(weights, carried, key):
    observation, state = carried
    noise_key, env_key = jax.random.split(key)
    mean = forward(weights["actor"], observation)
    noise = jax.random.normal(noise_key, mean.shape)
    action = mean + noise * jnp.exp(weights["log_scale"])
    actions = dict(zip(ENV.agents, jnp.split(action.clip(0, 1), ENV.num_agents), strict=True))
    keys = jax.random.split(env_key, len(action) // ENV.num_agents)
    following, state, reward, done, _ = jax.vmap(ENV.step)(keys, state, actions)
    value = forward(weights["critic"], observation)[:, 0]
    step = observation, action, log_density(noise, weights["log_scale"]), value
    return (rows(following), state), (*step, rows(reward), rows(done))


def advantages(values, last_value, rewards, dones):
    def earlier(carried, step):
        (advantage, next_value), (value, reward, done) = carried, step
        advantage = reward - value + GAMMA * ~done * (next_value + LAMBDA * advantage)
        return (advantage, value), advantage

    start = jnp.zeros_like(last_value), last_value
    return jax.lax.scan(earlier, start, (values, rewards, dones), reverse=True)[1]


def loss(weights, observation, action, old_log_density, advantage, target):
    noise = (action - forward(weights["actor"], observation)) / jnp.exp(weights["log_scale"])
    ratio = jnp.exp(log_density(noise, weights["log_scale"]) - old_log_density)
    surrogate = jnp.minimum(ratio * advantage, ratio.clip(1 - CLIP, 1 + CLIP) * advantage)
    error = forward(weights["critic"], observation)[:, 0] - target
    return 0.5 * (error**2).mean() - surrogate.mean() - ENTROPY * weights["log_scale"].sum()


def iterate(optimiser, carried, key):
    weights, moments, where = carried
    acting_key, order_key = jax.random.split(key)
    where, steps = jax.lax.scan(partial(act, weights), where, jax.random.split(acting_key, STEPS))
    *taken, value, reward, done = steps
    advantage = advantages(value, forward(weights["critic"], where[0])[:, 0], reward, done)
    standard = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    batch = [x.reshape(-1, *x.shape[2:]) for x in (*taken, standard, advantage + value)]

    def descend(carried, chosen):
        weights, moments = carried
        gradient = jax.grad(loss)(weights, *(x[chosen] for x in batch))
        change, moments = optimiser.update(gradient, moments)
        return (optax.apply_updates(weights, change), moments), None

    keys = jax.random.split(order_key, EPOCHS)
    orders = jnp.stack([jax.random.permutation(key, reward.size) for key in keys])
    learned, _ = jax.lax.scan(descend, (weights, moments), orders.reshape(EPOCHS * MINIBATCHES, -1))
    return (*learned, where), STEPS * reward.mean()


def train(envs, iterations, lr, key):
    """The return of each iteration's episodes."""
    actor_key, critic_key, env_key, run_key = jax.random.split(key, 4)
    weights = {
        "actor": new_network(actor_key, ACTIONS, 0.01),
        "critic": new_network(critic_key, 1, 1.0),
        "log_scale": jnp.full(ACTIONS, -0.5),
    }
    optimiser = optax.chain(optax.clip_by_global_norm(5.0), optax.adam(lr, eps=1e-6))
    observations, state = jax.vmap(ENV.reset)(jax.random.split(env_key, envs))
    start = weights, optimiser.init(weights), (rows(observations), state)
    keys = jax.random.split(run_key, iterations)
    # The weights are returned so that XLA cannot drop the last update.
    (weights, *_), returns = jax.lax.scan(partial(iterate, optimiser), start, keys)
    return returns, weights


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--iterations", type=int, default=5)
    parser.add_argument("--envs", type=int, default=256)
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    platform, _, index = args.device.partition(":")
    key = jax.device_put(jax.random.key(0), jax.devices(platform)[int(index or 0)])
    program = jax.jit(partial(train, args.envs, args.iterations, args.lr)).lower(key).compile()
    start = time.perf_counter()
    returns, _ = jax.block_until_ready(program(key))
    seconds = time.perf_counter() - start
    if not jnp.isfinite(returns).all():
        raise SystemExit(f"IPPO has diverged: its returns are {returns}")
    unit = 1 if sys.platform == "darwin" else 1024
    result = {
        "frames_per_second": args.envs * STEPS * args.iterations / seconds,
        "peak_memory_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20,
        "first_return": float(returns[0]),
        "last_return": float(returns[-1]),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
