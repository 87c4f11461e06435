"""Train PQN-VDN on JaxMARL's simple_spread, jitted whole, and print its speed as one line of JSON.

    python benchmarks/jaxmarl_pqn.py --width 256

The sizes are those of JaxMARL's config for MPE. Its baselines are not in its package, so this is
the same algorithm written here. All iterations are one XLA program, whose compilation is not timed.
"""

import argparse
import json
import time
from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import jaxmarl
import optax

ENVS, STEPS, EPOCHS, MINIBATCHES, GAMMA, LAMBDA = 256, 16, 4, 16, 0.9, 0.3
ENV = jaxmarl.make("MPE_simple_spread_v3")
AGENTS, CHOICES = ENV.num_agents, ENV.action_space("agent_0").n
INPUTS = ENV.observation_space("agent_0").shape[0] + AGENTS


def new_network(key, width):
    shapes = list(pairwise([INPUTS, width, width, CHOICES]))
    return [
        (jax.nn.initializers.lecun_normal()(key, shape), jnp.zeros((3, shape[1])))
        for key, shape in zip(jax.random.split(key, 3), shapes, strict=True)
    ]


def values(layers, x):
    for weight, (bias, gain, shift) in layers[:-1]:
        x = jax.nn.relu(jax.nn.standardize(x @ weight + bias) * (1 + gain) + shift)
    return x @ layers[-1][0] + layers[-1][1][0]


def inputs(by_agent):
    """[envs, agents, inputs], with ids."""
    seen = jnp.stack([by_agent[agent] for agent in ENV.agents], 1)
    return jnp.concatenate([seen, jnp.tile(jnp.eye(AGENTS), (ENVS, 1, 1))], -1)


def act(layers, epsilon, carried, key):
    (seen, state), (coin_key, choice_key, env_key) = carried, jax.random.split(key, 3)
    q = values(layers, seen)
    explores = jax.random.uniform(coin_key, q.shape[:2]) < epsilon
    action = jnp.where(
        explores, jax.random.randint(choice_key, q.shape[:2], 0, CHOICES), q.argmax(-1)
    )
    actions = dict(zip(ENV.agents, action.T, strict=True))
    following, state, reward, done, _ = jax.vmap(ENV.step)(
        jax.random.split(env_key, ENVS), state, actions
    )
    team_reward = sum(reward.values()) / AGENTS
    return (inputs(following), state), (
        seen,
        action,
        q.max(-1).sum(-1),
        team_reward,
        done["__all__"],
    )


def targets(best, last_best, rewards, dones):
    def earlier(carried, step):
        (target, next_best), (best, reward, done) = carried, step
        target = reward + GAMMA * ~done * ((1 - LAMBDA) * next_best + LAMBDA * target)
        return (target, best), target

    return jax.lax.scan(earlier, (last_best, last_best), (best, rewards, dones), reverse=True)[1]


def loss(layers, seen, action, target):
    chosen = jnp.take_along_axis(values(layers, seen), action[..., None], -1)
    return ((chosen.sum((1, 2)) - target) ** 2).mean()


def iterate(optimiser, carried, step):
    (layers, moments, where), (key, epsilon) = carried, step
    acting_key, order_key = jax.random.split(key)
    acting = partial(act, layers, epsilon)
    where, (seen, action, best, reward, done) = jax.lax.scan(
        acting, where, jax.random.split(acting_key, STEPS)
    )
    target = targets(best, values(layers, where[0]).max(-1).sum(-1), reward, done)
    batch = [x.reshape(-1, *x.shape[2:]) for x in (seen, action, target)]

    def descend(carried, chosen):
        layers, moments = carried
        gradient = jax.grad(loss)(layers, *(x[chosen] for x in batch))
        change, moments = optimiser.update(gradient, moments)
        return (optax.apply_updates(layers, change), moments), None

    keys = jax.random.split(order_key, EPOCHS)
    orders = jnp.stack([jax.random.permutation(key, reward.size) for key in keys])
    learned, _ = jax.lax.scan(descend, (layers, moments), orders.reshape(EPOCHS * MINIBATCHES, -1))
    return (*learned, where), reward.mean()


def train(width, iterations, key):
    weights_key, env_key, run_key = jax.random.split(key, 3)
    layers, optimiser = (
        new_network(weights_key, width),
        optax.chain(optax.clip_by_global_norm(1.0), optax.radam(5e-4)),
    )
    observations, state = jax.vmap(ENV.reset)(jax.random.split(env_key, ENVS))
    start = layers, optimiser.init(layers), (inputs(observations), state)
    schedule = jax.random.split(run_key, iterations), jnp.linspace(1, 0.1, iterations)
    # The weights are returned so that XLA cannot drop the last update.
    (layers, *_), rewards = jax.lax.scan(partial(iterate, optimiser), start, schedule)
    return rewards, layers


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--iterations", type=int, default=30)
    parser.add_argument("--width", type=int, default=256)
    args = parser.parse_args()
    key = jax.random.key(0)
    program = jax.jit(partial(train, args.width, args.iterations)).lower(key).compile()
    start = time.perf_counter()
    rewards, _ = jax.block_until_ready(program(key))
    speed = ENVS * STEPS * args.iterations / (time.perf_counter() - start)
    if not jnp.isfinite(rewards).all():
        raise SystemExit(f"PQN-VDN has diverged: its mean rewards are {rewards}")
    print(json.dumps({"frames_per_second": speed, "rewards": rewards.tolist()}))


if __name__ == "__main__":
    main()
