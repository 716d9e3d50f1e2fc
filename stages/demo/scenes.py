"""The scenes that the demo model learns: drawing them, and reading them back from pixels."""

import random
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

SIZE = 64
SHAPES = ("circle", "square", "triangle")
COLOURS = {
    "red": (220, 35, 35),
    "green": (35, 170, 60),
    "blue": (35, 70, 220),
    "yellow": (245, 225, 45),
    "white": (245, 245, 245),
    "black": (15, 15, 15),
    "purple": (150, 45, 180),
}


@dataclass(frozen=True)
class Scene:
    colour: str
    shape: str
    background: str

    @property
    def prompt(self) -> str:
        return f"a {self.colour} {self.shape} on a {self.background} background"


def random_scene(rng: random.Random) -> Scene:
    colour, background = rng.sample(list(COLOURS), 2)
    return Scene(colour, rng.choice(SHAPES), background)


def draw(scene: Scene, rng: random.Random) -> Image.Image:
    """Draw the scene with its shape at a random place and size."""
    side = SIZE * 4  # drawn large and reduced, for smooth edges
    extent = rng.uniform(0.36, 0.66) * side
    left, top = (rng.uniform(0.05 * side, 0.95 * side - extent) for _ in range(2))
    image = Image.new("RGB", (side, side), COLOURS[scene.background])
    _fill(image, scene.shape, (left, top, left + extent, top + extent), COLOURS[scene.colour])
    return image.reduce(4)


def recognise(image: Image.Image) -> Scene | None:
    """Name the scene in a picture, or give None unless it is one clear shape on one colour."""
    names = list(COLOURS)
    pixels = np.asarray(image.convert("RGB"), dtype=np.float32)
    distances = np.linalg.norm(pixels[:, :, None] - np.array(list(COLOURS.values())), axis=-1)
    nearest = distances.argmin(-1)
    border = np.concatenate([nearest[0], nearest[-1], nearest[:, 0], nearest[:, -1]])
    background = int(np.bincount(border).argmax())
    others = nearest[nearest != background]
    if others.size < 0.03 * nearest.size:
        return None
    colour = int(np.bincount(others).argmax())
    if np.isin(nearest, (colour, background)).mean() < 0.93:
        return None

    mask = distances[..., colour] < distances[..., background]
    overlaps = {shape: _overlap(mask, shape) for shape in SHAPES}
    shape = max(SHAPES, key=lambda name: overlaps[name])
    return Scene(names[colour], shape, names[background]) if overlaps[shape] > 0.8 else None


def _overlap(mask: np.ndarray, shape: str) -> float:
    """Give the intersection over union with the ideal shape of the mask's area and centre."""
    share_of_box = {"circle": np.pi / 4, "square": 1.0, "triangle": 0.5}[shape]
    rows, columns = np.nonzero(mask)
    extent = 4 * np.sqrt(rows.size / share_of_box)
    left = 4 * (columns.mean() + 0.5) - extent / 2
    top = 4 * (rows.mean() + 0.5) - extent * (2 / 3 if shape == "triangle" else 1 / 2)
    canvas = Image.new("L", (4 * mask.shape[1], 4 * mask.shape[0]))
    _fill(canvas, shape, (left, top, left + extent, top + extent), 255)
    ideal = np.asarray(canvas.reduce(4)) > 127
    return float((ideal & mask).sum() / (ideal | mask).sum())


def _fill(
    image: Image.Image, shape: str, box: tuple[float, ...], colour: int | tuple[int, ...]
) -> None:
    pen = ImageDraw.Draw(image)
    left, top, right, bottom = box
    if shape == "circle":
        pen.ellipse(box, colour)
    elif shape == "square":
        pen.rectangle(box, colour)
    else:
        pen.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], colour)
