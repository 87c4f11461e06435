"""Bias, variance and cost of the gradient estimators for discrete actions.

    python benchmarks/estimators.py [--draws N] [--publish]

A problem is a vector of logits and a value for each choice, both random. The objective is the
expected value of a draw, so its exact gradient is known.
"""

import argparse
import time

import torch
from matplotlib.figure import Figure
from tables import DOCS, hardware, markdown_table, publish

from trl_marl.modules import AnnealedGumbel, GappedStraightThrough, GumbelRao, StraightThroughGumbel

PROBLEMS, CHOICES = 32, 9
TEMPERATURES = (0.25, 0.5, 1.0, 2.5)
ESTIMATORS = {
    "stgs": StraightThroughGumbel,
    "tags": lambda temperature: AnnealedGumbel(1, temperature, temperature),
    "grmck": lambda temperature: GumbelRao(temperature, samples=10),
    "gst": GappedStraightThrough,
}


def gradients(estimator, logits, values):
    logits = logits.clone().requires_grad_()
    return torch.autograd.grad((estimator(logits) * values).sum(), logits)[0]


def errors(estimator, draws):
    """Squared bias and variance of one draw's gradient, over the squared exact gradient."""
    torch.manual_seed(0)
    logits, values = torch.randn(2, PROBLEMS, CHOICES)
    exact = gradients(lambda x: x.softmax(-1), logits, values)
    samples = gradients(estimator, logits.expand(draws, -1, -1), values)
    scale = exact.square().sum()
    variance = samples.var(0).sum() / scale
    # The mean of finitely many draws misses by variance / draws even without a bias.
    bias = (samples.mean(0) - exact).square().sum() / scale - variance / draws
    return max(bias.item(), 0.0), variance.item()


def microseconds(estimator, rows=768, repeats=100):
    """Processor time of a forward and backward pass, the least of five rounds."""
    logits, values = torch.randn(2, rows, CHOICES)
    rounds = []
    for _ in range(5):
        start = time.process_time()
        for _ in range(repeats):
            gradients(estimator, logits, values)
        rounds.append((time.process_time() - start) / repeats * 1e6)
    return min(rounds)


def plot(results, costs):
    figure = Figure(figsize=(10, 3), layout="constrained")
    *panels, cost_panel = figure.subplots(1, 3)
    for index, (panel, title) in enumerate(zip(panels, ("Squared bias", "Variance"), strict=True)):
        for name, style in zip(ESTIMATORS, ("o-", "x:", "s-", "^-"), strict=True):
            heights = [results[name, temperature][index] for temperature in TEMPERATURES]
            panel.plot(TEMPERATURES, heights, style, label=name)
        panel.set(title=f"{title}, relative", xlabel="temperature", xscale="log", yscale="log")
        panel.set_xticks(TEMPERATURES, map(str, TEMPERATURES))
        panel.minorticks_off()
    panels[0].legend()
    cost_panel.bar(list(costs), list(costs.values()), color=["C0", "C1", "C2", "C3"])
    cost_panel.set(title="Cost of 768 draws", ylabel="microseconds")
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--draws", type=int, default=4000, help="for each problem")
    parser.add_argument("--publish", action="store_true", help="write the table and plot to docs/")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    results = {
        (name, temperature): errors(make(temperature), arguments.draws)
        for name, make in ESTIMATORS.items()
        for temperature in TEMPERATURES
    }
    costs = {name: microseconds(make(1.0)) for name, make in ESTIMATORS.items()}
    header = ["Estimator", *(f"T = {t}: bias², variance" for t in TEMPERATURES), "µs"]
    rows = [
        [
            f"`{name}`",
            *("{:.3f}, {:.2f}".format(*results[name, t]) for t in TEMPERATURES),
            round(cost),
        ]
        for name, cost in costs.items()
    ]
    text = f"{markdown_table(header, rows)}\n\nProcessor time of one thread on {hardware()}."
    if not arguments.publish:
        print(text)
        return
    (DOCS / "images").mkdir(exist_ok=True)
    plot(results, costs).savefig(DOCS / "images" / "estimators.png", dpi=110)
    publish("off-policy.md", "estimators", text)


if __name__ == "__main__":
    main()
