"""Plays exported policies in bare envs, from policy.json alone, and prints their actions."""

import importlib
import json
import sys
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import onnxruntime


def flatten(observation, parts):
    pieces = []
    for part in parts:
        value = np.ravel(reduce(getitem, part["path"], observation))
        one_hots = zip(value, part["categories"], part["start"], strict=False)
        pieces += [np.eye(size)[x - start] for x, size, start in one_hots] or [value]
    return np.concatenate(pieces)


def play(folder, factory, kwargs, seed):
    module, name = factory.split(":")
    env = getattr(importlib.import_module(module), name)(**kwargs)
    (group,) = json.loads(Path(folder, "policy.json").read_text())["groups"].values()
    session = onnxruntime.InferenceSession(Path(folder, group["file"]))
    inputs = {x["name"]: np.zeros((1, *x["shape"][1:]), x["dtype"]) for x in group["inputs"]}
    names, taken = [output["name"] for output in group["outputs"]], []
    observations, infos = env.reset(seed=seed)
    while env.agents:
        for i, agent in enumerate(group["agents"]):
            inputs["observation"][0, i] = flatten(observations[agent], group["observation"])
            if "action_mask" in inputs:
                inputs["action_mask"][0, i] = infos[agent]["action_mask"]
        outputs = dict(zip(names, session.run(names, inputs), strict=True))
        inputs |= {name: outputs[source] for name, source in group["carried"].items()}
        taken.append(outputs["action"][0].tolist())
        actions = dict(zip(group["agents"], outputs["action"][0], strict=True))
        observations, _, _, _, infos = env.step(actions)
    return taken


if __name__ == "__main__":
    episodes = [play(**job) for job in json.loads(sys.argv[1])]
    assert not {"trl_marl", "torch"} & set(sys.modules)
    print(json.dumps(episodes))
