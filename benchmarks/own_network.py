"""The speed of the plainest user's MLP beside ours, on bench/mappo-navigation.

python benchmarks/own_network.py [--publish]
"""

import argparse
import statistics

from torch import nn

ITERATIONS, FRAMES = 12, 25_600


class Mlp(nn.Sequential):
    """The layers of the preset's own network."""

    def __init__(self, inputs, outputs, agents):
        hidden = [nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()]
        super().__init__(*hidden, nn.Linear(64, outputs))


def main():
    from launch import train
    from tables import hardware, markdown_table, publish

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--publish", action="store_true", help="write docs/networks.md")
    args = parser.parse_args()
    workload = ["preset=bench/mappo-navigation", f"frames={ITERATIONS * FRAMES}"]
    users = [f"model.{setting}={__file__}:Mlp" for setting in ("network", "critic_network")]
    rows = []
    for compile in ("true", "false"):
        settings = [*workload, f"compile={compile}", "task.compile=true", f"device={args.device}"]
        pairs = [
            [train(*settings, *networks).frames_per_second for networks in ([], users)]
            for _ in range(args.repeats)
        ]
        ours, theirs = map(statistics.median, zip(*pairs, strict=True))
        rows.append([f"`{compile}`", f"{ours:,.0f}", f"{theirs:,.0f}", f"{theirs / ours:.2f}x"])
    header = ["`compile`", "Our MLP, frames/s", "A plain `nn.Sequential`, frames/s", "Ratio"]
    text = f"{markdown_table(header, rows)}\n\nMeasured on: {hardware(args.device)}."
    publish("networks.md", "own-network", text) if args.publish else print(text)


if __name__ == "__main__":
    main()
