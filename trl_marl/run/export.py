"""Write each group's actor as a file that runs without this library, and check that it does."""

import contextlib
import copy
import json
import logging
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from trl_marl import keys
from trl_marl.envs.external.codec import Codec
from trl_marl.errors import RunError, UsageError, import_extra
from trl_marl.modules import TeamPolicy
from trl_marl.modules.protocol import split_fields
from trl_marl.run.numpy_policy import plain_codec
from trl_marl.run.plain_actor import PlainActor, plain_actors
from trl_marl.user_code import is_users

Format = Literal["pt2", "onnx"]
Runner = Callable[[Mapping[str, Tensor]], Sequence[Tensor]]

DESCRIPTION = "policy.json"
_CHECKED_BATCHES = (1, 2, 37)
_CHECKED_STEPS = 8
_TOLERANCE = 1e-4


def export_policy(
    policy: TeamPolicy, out: Path, format: Format, codecs: Mapping[str, Codec] | None = None
) -> list[Path]:
    """Write ``GROUP.pt2`` or ``GROUP.onnx`` for each group, and ``policy.json``, into ``out``.

    Nothing lands there until every file, loaded again, acts as the policy does.
    """
    if format == "onnx":
        for module in ("onnx", "onnxscript", "onnxruntime"):
            import_extra(module, "onnx")
    actors, groups = plain_actors(policy), {}
    try:
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out) as scratch:
            for name, actor in actors.items():
                file = Path(scratch, f"{name}.{format}")
                with _quiet_exporters():
                    check_against(actor.eval(), _written(actor, file))
                codec = (codecs or {}).get(name) or plain_codec(actor.group)
                groups[name] = {"file": file.name, **_describe(actor, codec)}
            description = json.dumps({"format": format, "groups": groups}, indent=2)
            Path(scratch, DESCRIPTION).write_text(description + "\n")
            return [file.replace(out / file.name) for file in sorted(Path(scratch).iterdir())]
    except OSError as error:
        raise UsageError(
            f"Cannot write in {out}: {error.strerror}. Choose another --out."
        ) from None


def _written(actor: PlainActor, file: Path) -> Runner:
    """Export a copy in which each network has put its ``for_export()`` in its own place."""
    actor = copy.deepcopy(actor)
    for parent in list(actor.modules()):
        for name, child in list[Any](parent.named_children()):
            if hasattr(type(child), "for_export"):
                parent.register_module(name, child.for_export().eval())
    try:
        return (_write_onnx if file.suffix == ".onnx" else _write_pt2)(actor, file)
    except (UsageError, OSError):
        raise
    except Exception as error:  # The exporters have many kinds.
        raise UsageError(
            f"The actor of group '{actor.group.name}' cannot be exported as {file.suffix[1:]}"
            f"{_users_line(error)}: {type(error).__name__}: {str(error).strip().splitlines()[0]} "
            "An exported network takes any batch size and cannot branch on values; a subclass of "
            "modules.Network can give such a form in for_export()."
        ) from error


def _users_line(error: Exception) -> str:
    frames = traceback.walk_tb(error.__traceback__)
    places = [
        f" ({frame.f_code.co_filename}, line {line})"
        for frame, line in frames
        if is_users(frame.f_globals.get("__name__", ""), frame.f_code.co_filename)
    ]
    return places[-1] if places else ""


def _trace(actor: PlainActor) -> torch.export.ExportedProgram:
    # Tracing takes a size of 1 for a constant, so the example has more.
    inputs = tuple(actor.blank_inputs(3).values())
    batch = torch.export.Dim("batch", min=1)
    return torch.export.export(actor, inputs, dynamic_shapes=(tuple({0: batch} for _ in inputs),))


def _write_pt2(actor: PlainActor, file: Path) -> Runner:
    torch.export.save(_trace(actor), file)
    module = torch.export.load(file).module()
    return lambda inputs: module(*inputs.values())


def _write_onnx(actor: PlainActor, file: Path) -> Runner:
    import onnxruntime

    program: Any = torch.onnx.export(
        _trace(actor), input_names=actor.input_names, output_names=actor.output_names, verbose=False
    )
    program.rename_axes({program.model.graph.inputs[0].shape[0].value: "batch"})
    program.save(file, external_data=False)
    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])

    def run(inputs: Mapping[str, Tensor]) -> list[Tensor]:
        outputs = session.run(None, {name: value.numpy() for name, value in inputs.items()})
        return [torch.from_numpy(output) for output in outputs]

    return run


@torch.no_grad()
def check_against(actor: PlainActor, runner: Runner) -> None:
    """Compare all outputs on random observations and masks, over several steps and batch sizes."""
    generator = torch.Generator().manual_seed(0)
    for batch in _CHECKED_BATCHES:
        inputs = actor.blank_inputs(batch)
        for _ in range(_CHECKED_STEPS):
            inputs |= _random_inputs(actor, batch, generator)
            expected, found = actor(*inputs.values()), runner(inputs)
            clear = ~_near_ties(actor, inputs)
            for name, ours, theirs in zip(actor.output_names, expected, found, strict=True):
                if ours.shape != theirs.shape or not torch.allclose(
                    ours[clear], theirs[clear], rtol=_TOLERANCE, atol=_TOLERANCE
                ):
                    raise RunError(
                        f"The exported actor of group '{actor.group.name}' gives another '{name}' "
                        f"than the policy, at batch size {batch}. No file was written."
                    )
            inputs |= dict(zip(actor.carried, expected[1:], strict=True))


def _random_inputs(actor: PlainActor, batch: int, generator: torch.Generator) -> dict[str, Tensor]:
    group = actor.group
    observation = torch.randn(batch, group.size, group.observation_size, generator=generator)
    if (normaliser := getattr(actor.policy.actor, "normaliser", None)) is not None:
        observation = normaliser.mean + normaliser.std * observation  # or all would be clipped
    for name in group.observation_bytes:
        part = split_fields(observation, group.observation_parts)[name]
        part.copy_(torch.randint(256, part.shape, generator=generator))
    inputs = {keys.OBSERVATION: observation}
    for name, (other, key) in actor.of_others.items():
        blank = actor.blank_inputs(batch)[name]
        draws = torch.rand(blank.shape, generator=generator)
        if key == keys.ACTION and not other.action.continuous:
            draws = draws * torch.tensor(other.action.choices)
        inputs[name] = draws < 0.7 if key == keys.ALIVE else draws.to(blank.dtype)
    if keys.ALIVE in actor.input_names:
        inputs[keys.ALIVE] = torch.rand(batch, group.size, 1, generator=generator) < 0.7
    if not group.has_action_mask:
        return inputs
    draws = torch.rand(batch, group.size, group.action.width, generator=generator)
    parts = draws.split(group.action.choices, -1)
    legal = [(part > 0.5) | (part == part.amax(-1, keepdim=True)) for part in parts]
    return inputs | {keys.ACTION_MASK: torch.cat(legal, -1)}


def _near_ties(actor: PlainActor, inputs: Mapping[str, Tensor]) -> Tensor:
    """``[batch, agents]``: where rounding alone may change the best discrete action."""
    ties = torch.zeros(inputs[keys.OBSERVATION].shape[:2], dtype=torch.bool)
    if not actor.group.action.continuous and actor.policy.head.reads:
        step = actor.policy.act(actor.pack(*inputs.values()), explore=False)
        outputs = actor.policy.outputs(step, unroll=False)
        for part in actor.policy.head.scores(outputs).split(actor.group.action.choices, -1):
            ties |= torch.isclose(part, part.amax(-1, keepdim=True), atol=1e-6).sum(-1) > 1
    return ties.cumsum(1) > 0 if actor.policy.chooses_in_turn else ties


def _describe(actor: PlainActor, codec: Codec) -> dict[str, Any]:
    def tensors(names: Sequence[str], values: Any) -> list[dict[str, Any]]:
        return [
            {"name": name, "shape": ["batch", *value.shape[1:]], "dtype": str(value.numpy().dtype)}
            for name, value in zip(names, values, strict=True)
        ]

    inputs, spaces = actor.blank_inputs(1).values(), codec.describe()
    with torch.no_grad():
        outputs = actor(*inputs)
    return {
        "agents": actor.group.agents,
        "mixes_agents": actor.policy.mixes_agents,
        "inputs": tensors(actor.input_names, inputs),
        "outputs": tensors(actor.output_names, outputs),
        "carried": dict(zip(actor.carried, actor.output_names[1:], strict=True)),
        "observation": [
            {**described, "size": leaf.size}
            for described, leaf in zip(spaces["leaves"], codec.leaves, strict=True)
        ],
        "action": spaces["action"],
    }


@contextlib.contextmanager
def _quiet_exporters() -> Iterator[None]:
    """They warn about their own internals and about packages that we do not use."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
