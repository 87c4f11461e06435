"""Run folders with chosen returns, written without training."""

import yaml

from trl_marl.run import folder


def write_run(root, algo, task, seed, returns, *, settings=None, status="finished", seconds=1.0):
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
    rows = [
        f"{100 * i},{seconds * i},{'' if value is None else value}\n"
        for i, value in enumerate(returns, start=1)
    ]
    (path / "metrics.csv").write_text("frames,seconds,eval/return\n" + "".join(rows))
    run.set_status(status, "It diverged." if status == "failed" else None)
    run.release()
    return path
