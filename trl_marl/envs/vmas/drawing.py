"""Draw a VMAS world with Pillow: no display, no OpenGL."""

import math
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw

Point = tuple[float, float]
Colour = tuple[int, int, int, int]

_OVERSAMPLING = 3  # Pillow does not smooth edges, so a larger picture is scaled down.
_PAPER, _GRID, _BORDER = (250, 250, 247), (0, 0, 0, 14), (0, 0, 0, 110)
_GRID_SPACING = 0.25


class _Canvas:
    """A square picture of the world from ``-reach`` to ``reach``, with y pointing up."""

    def __init__(self, size: int, reach: float) -> None:
        self._pixels, self.reach = size * _OVERSAMPLING, reach
        self.image = Image.new("RGB", (self._pixels, self._pixels), _PAPER)
        self._pen = ImageDraw.Draw(self.image, "RGBA")
        self._scale, self._stroke = self._pixels / (2 * reach), self._pixels / 400

    def _place(self, point: Point) -> Point:
        return (point[0] + self.reach) * self._scale, (self.reach - point[1]) * self._scale

    def line(self, points: list[Point], colour: Colour, weight: float = 1) -> None:
        width = max(1, round(weight * self._stroke))
        self._pen.line([*map(self._place, points)], colour, width, joint="curve")

    def polygon(self, corners: list[Point], fill: Colour | None, edge: Colour) -> None:
        if fill:
            self._pen.polygon([*map(self._place, corners)], fill)
        self.line([*corners, corners[0]], edge, 1 if fill else 2)

    def disc(self, centre: Point, radius: float, fill: Colour, edge: Colour) -> None:
        (x, y), r = self._place(centre), radius * self._scale
        self._pen.ellipse([x - r, y - r, x + r, y + r], fill, edge, max(1, round(self._stroke)))


def draw_world(world: Any, index: int, size: int) -> np.ndarray:
    """Entities in their shapes and colours, with lidar hits and the force on each agent."""
    shown = [
        entity
        for entity in world.entities
        if entity.is_rendering[index] and entity.state.pos[index].isfinite().all()
    ]
    canvas = _Canvas(size, _reach(world, index))
    _draw_ground(canvas, world)
    for entity in shown:
        _draw_lidars(canvas, entity, index)
    for entity in shown:
        _draw_entity(canvas, entity, index, is_agent=entity in world.agents)
    return np.array(canvas.image.resize((size, size), Image.Resampling.LANCZOS))


def _reach(world: Any, index: int) -> float:
    """The bounds, or room for the usual start area; it grows only to keep agents in view."""
    bounds = [1.1 if side is None else side for side in (world.x_semidim, world.y_semidim)]
    positions = torch.stack([agent.state.pos[index] for agent in world.agents])
    return 1.12 * max(*bounds, float(positions.nan_to_num(0, 0, 0).abs().max()))


def _draw_ground(canvas: _Canvas, world: Any) -> None:
    far = canvas.reach
    spacing = _GRID_SPACING * 2 ** max(0, math.floor(math.log2(far)))
    count = math.floor(far / spacing)
    for at in (i * spacing for i in range(-count, count + 1)):
        canvas.line([(at, -far), (at, far)], _GRID, 0.7)
        canvas.line([(-far, at), (far, at)], _GRID, 0.7)
    x, y = (2 * far if side is None else side for side in (world.x_semidim, world.y_semidim))
    canvas.line([(-x, -y), (x, -y), (x, y), (-x, y), (-x, -y)], _BORDER)


def _turned(entity: Any, index: int, offsets: list[Point]) -> list[Point]:
    (x, y), angle = (
        entity.state.pos[index].tolist(),
        float(entity.state.rot[index].nan_to_num(0, 0, 0)),
    )
    cos, sin = math.cos(angle), math.sin(angle)
    return [(x + cos * dx - sin * dy, y + sin * dx + cos * dy) for dx, dy in offsets]


def _colour(entity: Any, index: int, alpha: float, shade: float = 1) -> Colour:
    rgb = torch.as_tensor(entity.color, dtype=torch.float32)
    rgb = rgb[index] if rgb.ndim > 1 else rgb
    red, green, blue = (round(255 * shade * x) for x in rgb[:3].clamp(0, 1).tolist())
    return red, green, blue, round(255 * alpha)


def _draw_lidars(canvas: _Canvas, entity: Any, index: int) -> None:
    for sensor in getattr(entity, "sensors", ()):
        if getattr(sensor, "_last_measurement", None) is None or not sensor._render:
            continue
        distances = sensor._last_measurement[index].tolist()
        for angle, distance in zip(sensor._angles[index].tolist(), distances, strict=True):
            ray = _turned(
                entity, index, [(0, 0), (distance * math.cos(angle), distance * math.sin(angle))]
            )
            hit = distance < 0.999 * sensor._max_range
            canvas.line(ray, _colour(entity, index, 0.7 if hit else 0.18), 0.7)


def _draw_entity(canvas: _Canvas, entity: Any, index: int, is_agent: bool) -> None:
    shape = entity.shape
    solid = is_agent or entity.collide  # What cannot be touched, such as a goal, is pale.
    fill, edge = _colour(entity, index, 0.85 if solid else 0.3), _colour(entity, index, 1, 0.7)
    (centre,) = _turned(entity, index, [(0, 0)])
    if hasattr(shape, "radius"):
        canvas.disc(centre, shape.radius, fill, edge)
    elif hasattr(shape, "hollow"):
        x, y = shape.length / 2, shape.width / 2
        corners = _turned(entity, index, [(-x, -y), (x, -y), (x, y), (-x, y)])
        canvas.polygon(corners, _colour(entity, index, 0.15) if shape.hollow else fill, edge)
    else:
        ends = _turned(entity, index, [(-shape.length / 2, 0), (shape.length / 2, 0)])
        canvas.line(ends, edge, 2.5)
    if is_agent and entity.movable:
        force = entity.state.force[index].nan_to_num(0, 0, 0)
        dx, dy = (1.6 * shape.circumscribed_radius() * force / force.norm().clamp(min=1)).tolist()
        canvas.line(
            [centre, (centre[0] + dx, centre[1] + dy)], _colour(entity, index, 1, 0.45), 1.5
        )
