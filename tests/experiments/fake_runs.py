"""Run folders with chosen returns, written without training."""

import yaml

from trl_marl.run import folder


def write_run(
    root, algo, task, seed, returns, *, settings=None, status="finished", seconds=1.0, columns=None
):
    """Iteration i ends at `100 * i` frames and `seconds * i`. A return of None is left blank."""
    config = {"algo": {"name": algo, "lr": 0.001}, "task": {"name": task}, "seed": seed}
    config |= {"device": "cpu", "threads": 1}
    for key, value in (settings or {}).items():
        *sections, last = key.split(".")
        section = config
        for name in sections:
            section = section.setdefault(name, {})
        section[last] = value
    path = root / f"run{len(list(root.glob('run*'))):03}"
    run = folder.RunFolder(path)
    run.create(yaml.safe_dump(config))
    columns = {"eval/return": returns, **(columns or {})}
    rows = [["frames", "seconds", *columns]]
    for i, values in enumerate(zip(*columns.values(), strict=True), start=1):
        rows.append([100 * i, seconds * i, *("" if x is None else x for x in values)])
    (path / "metrics.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    run.set_status(status, "It diverged." if status == "failed" else None)
    run.release()
    return path
