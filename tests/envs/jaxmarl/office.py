"""A JaxMARL env of a user's own: unlike agents, masks, a death, a real end and a time limit."""

import jax
import jax.numpy as jnp
from jaxmarl.environments import MultiAgentEnv, spaces


class Office(MultiAgentEnv):
    """Each clerk sees a number and is paid for naming it. `clerk_1` leaves after two steps."""

    def __init__(self, max_steps=5, closes_at=99, stuck=False):
        super().__init__(3)
        self.agents = ["clerk_0", "clerk_1", "boss"]
        self.max_steps, self.closes_at, self.stuck = max_steps, closes_at, stuck
        self.action_spaces = dict.fromkeys(self.agents, spaces.Discrete(3))
        self.action_spaces["boss"] = spaces.MultiDiscrete([2, 2])

    def observe(self, state):
        number = jax.nn.one_hot(state["number"], 3)
        seen = {"clerk_0": number, "clerk_1": number, "boss": jnp.ones(1) * state["time"]}
        return seen | {"world_state": jnp.append(number, state["time"])}

    def reset(self, key):
        state = {"number": jax.random.randint(key, (), 0, 3), "time": 0}
        return self.observe(state), state

    def get_avail_actions(self, state):
        wrong = jnp.arange(3) == (state["number"] + 1) % 3
        first = ~wrong & ~(self.stuck & (state["time"] == 1))
        return {"clerk_0": first, "clerk_1": ~wrong & (state["time"] < 2), "boss": jnp.ones(4)}

    def step_env(self, key, state, actions):
        rewards = {name: actions[name] == state["number"] for name in self.agents[:2]}
        rewards["boss"] = actions["boss"][0] * (1 - actions["boss"][1])
        state = {"number": jax.random.randint(key, (), 0, 3), "time": state["time"] + 1}
        over = state["time"] >= min(self.max_steps, self.closes_at)
        dones = dict.fromkeys([*self.agents, "__all__"], over)
        dones["clerk_1"] = over | (state["time"] >= 2)
        info = {"time": state["time"], "paid": rewards, "boss": {"mood": jnp.ones(2)}}
        return self.observe(state), state, rewards, dones, info
