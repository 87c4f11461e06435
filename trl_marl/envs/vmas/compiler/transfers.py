"""LLVM IR that copies the rows of a tensor ``[envs, width]`` to the lanes of cells, and back."""

import math

import torch

from trl_marl.envs.vmas.compiler.instructions import Body, Module, repeat
from trl_marl.envs.vmas.compiler.program import Port

_ARGUMENTS = "ptr noalias %tensor, ptr noalias %cells, i64 %width, i64 %first, i64 %count"


def transfer(module: Module, port: Port, inward: bool) -> str:
    """Define the function that does so for ``count`` envs from ``first`` on; returns its name."""
    dtype, verb = port.dtype, "read" if inward else "reduce" if port.reduced else "write"
    kind = "float" if dtype.is_floating_point else f"i{8 * dtype.itemsize}"
    sign = "s" if dtype.is_signed else "u"
    name = f"@{verb}_{sign}{kind}"
    module.define(
        name, f"internal void {name}({_ARGUMENTS})", _by_elements(module, verb, kind, sign)
    )
    if verb == "write" and dtype is torch.float32 and math.prod(port.shape) >= module.lanes:
        name, body = "@write_tiles", _by_tiles(module, otherwise=name)
        module.define(name, f"internal void {name}({_ARGUMENTS})", body)
    return name


def _by_elements(module: Module, verb: str, kind: str, sign: str) -> list[str]:
    if verb == "read":
        cast = "bitcast" if kind == "float" else f"{sign}itofp"
        copy = [f"%x = load {kind}, ptr %element", f"%y = {cast} {kind} %x to float"]
        copy.append("store float %y, ptr %lane.cell")
    elif verb == "reduce":
        copy = ["%x = load float, ptr %lane.cell", "%old = load float, ptr %element"]
        copy += ["%is.more = fcmp ogt float %x, %old"]
        copy += ["%y = select i1 %is.more, float %x, float %old", "store float %y, ptr %element"]
    else:
        cast = "bitcast" if kind == "float" else f"fpto{sign}i"
        copy = ["%x = load float, ptr %lane.cell", f"%y = {cast} float %x to {kind}"]
        copy.append(f"store {kind} %y, ptr %element")
    element = [
        f"%position = add i64 {0 if verb == 'reduce' else '%row.start'}, %column",
        f"%element = getelementptr {kind}, ptr %tensor, i64 %position",
        f"%lane.cell = getelementptr [{module.lanes} x float], ptr %cells, i64 %column, i64 %lane",
    ]
    row = ["%env = add i64 %first, %lane", "%row.start = mul i64 %env, %width"]
    return repeat("lane", "%count", row + repeat("column", "%width", element + copy))


def _by_tiles(module: Module, otherwise: str) -> list[str]:
    """Transposes squares in registers. The last overlaps the one before: masked stores are slow."""
    lanes, floats, words = module.lanes, module.floats, module.words
    body = Body(module)
    last = body.emit(f"sub i64 %width, {lanes}")
    is_inside = body.emit(f"icmp slt i64 %column, {last}")
    column = body.emit(f"select i1 {is_inside}, i64 %column, i64 {last}")
    start = body.emit(f"mul i64 {column}, {lanes}")
    tile = [
        body.load(body.address("cells", body.emit(f"add i64 {start}, {i * lanes}")))
        for i in range(lanes)
    ]
    half = lanes // 2
    zips = [
        module.counting([at + i // 2 + i % 2 * lanes for i in range(lanes)]) for at in (0, half)
    ]
    for _ in range(half.bit_length()):
        tile = [
            body.emit(f"shufflevector {floats} {tile[i]}, {floats} {tile[i + half]}, {words} {way}")
            for i in range(half)
            for way in zips
        ]
    for lane, values in enumerate(tile):
        row = body.emit(f"mul i64 {body.emit(f'add i64 %first, {lane}')}, %width")
        body.store(values, body.address("tensor", body.emit(f"add i64 {row}, {column}")))
    return [
        f"%is.full = icmp eq i64 %count, {lanes}",
        "br i1 %is.full, label %full, label %short",
        "short:",
        f"call void {otherwise}({_ARGUMENTS})",
        "ret void",
        "full:",
        *repeat("column", "%width", body.lines, lanes),
    ]
