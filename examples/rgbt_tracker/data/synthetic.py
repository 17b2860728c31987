"""Generate visible and thermal sequences in LasHeR's layout, to train and test without a dataset.

Everything is painted in four channels, red, green, blue and heat, with values from 0 to 255.
"""

import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator
from tqdm import tqdm

from ..annotations import DATASETS
from .files import translate_disk_errors

WIDTH, HEIGHT = 256, 192
MARGIN = 16  # of scenery around the frame, for the camera to pan over
SPRITE = 64  # side of the canvas that an object is painted on
# Each sequence has one condition, named by LasHeR's attributes.
CONDITIONS = {"LI": "darkness", "TC": "thermal crossover", "PO": "occlusion", "SA": "distractors"}

Motion = Callable[[float], np.ndarray]  # a value at each time
SceneRenderer = Callable[
    [Generator, str, range], Iterator[tuple[list[np.ndarray], np.ndarray]]
]  # as `render_scene` below
Shape = Callable[[np.ndarray, float], None]  # paints part numbers from 1 on a canvas, at a time given in frames


def create_oscillator(rng: Generator, amplitude: float, period: float, size: int = 1) -> Motion:
    """A smooth random function of time that stays within ±amplitude."""
    rates = 2 * np.pi / (period * rng.uniform(0.6, 1.6, (2, size)) * [[1], [0.4]])
    phases = rng.uniform(0, 2 * np.pi, (2, size))
    return lambda time: amplitude * np.array([0.75, 0.25]) @ np.sin(rates * time + phases)


def _generate_texture(rng: Generator, width: int, height: int, grids: tuple[int, ...], strength: float) -> np.ndarray:
    """Smooth noise at several scales, mostly in brightness and, independently, in heat."""
    texture = np.zeros((height, width, 4), dtype=np.float32)
    for cells in grids:
        noise = rng.standard_normal((cells, cells, 4), dtype=np.float32)
        noise[..., :3] = noise[..., :1] + 0.25 * rng.standard_normal((cells, cells, 3))
        texture += cv2.resize(noise * rng.uniform(1, strength), (width, height), interpolation=cv2.INTER_CUBIC)
    return texture


def _sample_colours(rng: Generator, count: int, temperature: float, temperature_deviation: float) -> np.ndarray:
    light = rng.uniform(10, 230, (count, 1)) + rng.normal(0, rng.uniform(5, 60), (count, 3))
    return (
        np.column_stack([light, rng.normal(temperature, temperature_deviation, count)]).clip(0, 255).astype(np.float32)
    )


def _sample_polygon(rng: Generator, centre: np.ndarray, radius: float) -> np.ndarray:
    corners = rng.integers(3, 12)
    angles = (np.arange(corners) + rng.uniform(0, 0.8, corners)) * 2 * np.pi / corners + rng.uniform(0, 7)
    offsets = radius * rng.uniform(0.55, 1, (corners, 1)) * np.column_stack([np.cos(angles), np.sin(angles)])
    return (centre + offsets).astype(np.int32)


def _render_background(rng: Generator, temperature: float) -> np.ndarray:
    """Overlapping patches, poles and lines of every size, under noise of every size."""
    size = np.array([WIDTH, HEIGHT]) + 2 * MARGIN
    colours = _sample_colours(rng, int(rng.integers(8, 120)), temperature, rng.uniform(5, 40))
    colours += rng.uniform(0, 0.7) * (colours[0] - colours)
    image = np.full((size[1], size[0], 4), colours[0], dtype=np.uint8)
    for index, colour in enumerate(colours.tolist()):
        centre, radius, kind = rng.uniform(0, size), 200 / (1 + index) ** 0.75, rng.integers(4)
        if kind == 0:
            end = centre + rng.normal(0, 70, 2) * np.array([rng.choice([0, 1]), 1])
            cv2.line(image, _to_pixel(centre), _to_pixel(end), colour, int(rng.integers(1, 5)), cv2.LINE_AA)
        elif kind == 1:
            cv2.rectangle(image, _to_pixel(centre), _to_pixel(centre + radius * rng.uniform(0.2, 2, 2)), colour, -1)
        else:
            cv2.fillPoly(image, [_sample_polygon(rng, centre, radius)], colour, cv2.LINE_AA)
    return image + _generate_texture(rng, int(size[0]), int(size[1]), (4, 16, 48, 140), strength=rng.uniform(2, 13))


def _to_pixel(point: np.ndarray) -> list[int]:
    return point.astype(int).tolist()


def _create_pedestrian_shape(rng: Generator) -> Shape:
    stride, pace, phase = rng.uniform(0, 12), rng.uniform(0.15, 0.4), rng.uniform(0, 7)
    chest, limb, hip = int(rng.integers(4, 9)), int(rng.integers(4, 8)), int(rng.integers(32, 41))
    lean, gesture = create_oscillator(rng, 4, 60), create_oscillator(rng, rng.uniform(0, 12), 40, 2)

    def render(canvas: np.ndarray, time: float) -> None:
        swing, neck = stride * np.sin(pace * time + phase), 32 + int(lean(time)[0])
        for side, extent in zip((-1, 1), gesture(time), strict=True):
            knee = (32 + int(side * (2 + 0.6 * swing)), 48)
            leg = [(32 + 2 * side, hip), knee, (32 + int(side * (2 + swing)), 60)]
            cv2.polylines(canvas, [np.array(leg)], False, 1, limb)
            hand = (neck + int(side * (chest - 0.6 * swing) + extent), 34 - int(abs(extent)))
            cv2.line(canvas, (neck + side * (chest - 1), 15), hand, 2, limb - 2)
        cv2.line(canvas, (neck, 11 + chest), (32, hip - chest), 3, 2 * chest)
        cv2.circle(canvas, (neck, 6), 4, 4, -1)
        cv2.ellipse(canvas, (neck, 5), (4, 4), 0, 180, 360, 5, -1)

    return render


def _create_vehicle_shape(rng: Generator) -> Shape:
    roof, front, back = int(rng.integers(14, 26)), int(rng.integers(4, 22)), int(rng.integers(44, 60))

    def render(canvas: np.ndarray, time: float) -> None:
        cv2.fillPoly(canvas, [np.array([(front, 32), (front + 6, roof), (back - 4, roof), (back, 32)])], 2)
        cv2.rectangle(canvas, (front + 7, roof + 2), (back - 6, 31), 4, -1)
        cv2.rectangle(canvas, (2, 32), (61, 44), 3, -1)
        for x in (14, 49):
            cv2.circle(canvas, (x, 44), 6, 1, -1)

    return render


def _create_blob_shape(rng: Generator) -> Shape:
    parts = [_sample_polygon(rng, rng.uniform(-1, 1, 2) * (26 - radius), radius) for radius in (26, 18, 13, 9, 6)]
    turn = create_oscillator(rng, rng.uniform(0, 0.8), 120)

    def render(canvas: np.ndarray, time: float) -> None:
        rotation = cv2.getRotationMatrix2D((0, 0), np.degrees(turn(time)[0]), 1)[:, :2]
        for number, part in enumerate(parts, 1):
            cv2.fillPoly(canvas, [(part @ rotation + SPRITE / 2).astype(np.int32)], number)

    return render


class SceneObject:
    """An object with its own shape, colours and texture, whose size drifts."""

    def __init__(self, rng: Generator, shape: Shape, colours: np.ndarray, size: float) -> None:
        self.shape, self.colours = shape, colours
        self.texture = _generate_texture(rng, SPRITE, SPRITE, (5, 16), strength=14)
        self.scale = size / SPRITE * np.exp(rng.normal(0, 0.12, 2))
        self.growth, self.stretch = create_oscillator(rng, 0.25, 250), create_oscillator(rng, 0.12, 90, 2)
        self.shading = create_oscillator(rng, 15, 150, 2)

    def render(self, image: np.ndarray, centre: np.ndarray, time: float, opacity: np.ndarray) -> np.ndarray:
        """Blend the object into `image`, with an opacity for each channel, and return its xywh box."""
        parts = np.zeros((SPRITE, SPRITE), dtype=np.uint8)
        self.shape(parts, time)
        left, top, width, height = cv2.boundingRect(parts)
        tight = np.s_[top : top + height, left : left + width]
        size = (self.scale * np.exp(self.growth(time) + self.stretch(time)) * (width, height)).astype(int).clip(5)
        corner = (centre - size / 2).astype(int).clip(0, np.array(image.shape[1::-1]) - size)

        covered = (parts[tight] > 0).astype(np.float32)
        colour = (self.colours + self.shading(time)[[0, 0, 0, 1]]).astype(np.float32)[parts[tight]]
        colour = cv2.resize((colour + self.texture[tight]) * covered[..., None], size, interpolation=cv2.INTER_AREA)
        alpha = cv2.resize(covered, size, interpolation=cv2.INTER_AREA)[..., None]
        region = image[corner[1] : corner[1] + size[1], corner[0] : corner[0] + size[0]]
        region += opacity * (colour - alpha * region)
        return np.concatenate([corner, size])


class Camera:
    """A visible and a thermal sensor, which pan together and are slightly misaligned."""

    def __init__(self, rng: Generator, dark: bool) -> None:
        self.rng = rng
        self.pan = create_oscillator(rng, rng.uniform(0, MARGIN - 4), 80, 2)
        self.misalignment = rng.normal(0, 1, 2).round().clip(-3, 3).astype(int)
        self.gains = (rng.uniform(0.01, 0.08) if dark else rng.uniform(0.5, 1.15), rng.uniform(0.7, 1.2))
        self.blurs = (rng.uniform(0.3, 1), rng.uniform(0.4, 1.5))
        self.noise_levels = (rng.uniform(3, 7) if dark else rng.uniform(0, 4), rng.uniform(0, 4))
        self.noise = rng.standard_normal((HEIGHT + MARGIN, WIDTH + MARGIN), dtype=np.float32)

    def capture_images(self, scene: np.ndarray, time: float) -> tuple[list[np.ndarray], np.ndarray]:
        """Return the visible and thermal images, and the visible one's origin in the scene."""
        origin = MARGIN + self.pan(time).astype(int)
        views = [(cv2.cvtColor(scene, cv2.COLOR_BGRA2BGR), origin), (scene[..., 3], origin + self.misalignment)]
        images = []
        for (view, (x, y)), gain, blur, noise_level in zip(
            views, self.gains, self.blurs, self.noise_levels, strict=True
        ):
            image = cv2.GaussianBlur(view[y : y + HEIGHT, x : x + WIDTH], (5, 5), blur)
            offsets = self.rng.integers(MARGIN, size=(image.size // (WIDTH * HEIGHT), 2))
            noise = cv2.merge([self.noise[i : i + HEIGHT, j : j + WIDTH] for i, j in offsets])
            images.append(cv2.addWeighted(image, gain, noise, noise_level, 6, dtype=cv2.CV_8U))
        return images, origin


def render_scene(rng: Generator, condition: str, times: range) -> Iterator[tuple[list[np.ndarray], np.ndarray]]:
    """Yield the images and the target's xywh box at each of `times`, in one random scene."""
    ambient = rng.uniform(40, 150)
    background, camera = _render_background(rng, ambient), Camera(rng, dark=condition == "LI")
    kind = (_create_pedestrian_shape, _create_blob_shape, _create_vehicle_shape)[rng.choice(3, p=[0.55, 0.3, 0.15])]
    size = rng.uniform(28, 72) if kind is _create_pedestrian_shape else rng.uniform(22, 56)
    temperature = ambient + rng.uniform(30, 120) * rng.choice([1, -0.6], p=[0.85, 0.15])

    def create_object(kind: Callable[[Generator], Shape], temperature: float, size: float) -> SceneObject:
        colours = _sample_colours(rng, 6, temperature, rng.uniform(5, 25))
        colours[2] = colours[3]  # sleeves match the coat, and a roof the body
        return SceneObject(rng, kind(rng), colours, size)

    target = create_object(kind, temperature, size)
    middle, path = np.array([WIDTH, HEIGHT]) / 2 + MARGIN, create_oscillator(rng, 1, 220, 2)

    def get_target_position(time: float) -> np.ndarray:
        return middle + path(time) * (80, 45)

    def create_distractor_path(extent: float) -> Motion:
        offset = create_oscillator(rng, extent, 200, 2)
        return lambda time: get_target_position(time) + offset(time) * (1, 0.55)

    def create_static_path(position: np.ndarray) -> Motion:
        return lambda time: position

    # Distractors are of the target's kind and keep crossing its path, behind it or in front.
    scene_objects: list[tuple[SceneObject, Motion]] = [(target, get_target_position)]
    for _ in range(rng.integers(2, 5) if condition == "SA" else rng.integers(3)):
        other = create_object(kind, temperature + rng.normal(0, 20), size * rng.uniform(0.8, 1.2))
        scene_objects.insert(
            len(scene_objects) if rng.random() < 0.3 else 0, (other, create_distractor_path(size * rng.uniform(1, 2.2)))
        )
    for _ in range(3 if condition == "PO" else 0):
        obstacle = create_object(_create_blob_shape, ambient, size * 0.7)
        obstacle.scale *= (0.35, 2) if rng.random() < 0.5 else (1, 1)
        scene_objects.append(
            (obstacle, create_static_path(get_target_position(rng.choice(times)) + rng.normal(0, size / 4, 2)))
        )

    opacity = np.array([1, 1, 1, rng.uniform(0, 0.2) if condition == "TC" else 1], dtype=np.float32)
    for time in times:
        scene = background.copy()
        boxes = {member: member.render(scene, position(time), time, opacity) for member, position in scene_objects}
        images, origin = camera.capture_images(scene, time)
        yield images, boxes[target] - (*origin, 0, 0)


def generate(
    root: Path,
    split: str,
    sequences: int,
    frames: int,
    stride: int = 1,
    seed: int = 0,
    render_scene: SceneRenderer = render_scene,
) -> None:
    """Write the `train` or `test` split under `root`. The splits share no scene, whatever their seeds.

    Training gains more from many short sequences with a large `stride` between frames than from a few smooth ones.
    """
    if min(sequences, frames, stride) < 1:
        raise ValueError(f"sequences, frames and stride must be at least 1, not {sequences}, {frames} and {stride}.")
    subset = root / f"{split}ingset"
    listing = root / f"{subset.name}List.txt"
    if subset.exists() or listing.exists():
        raise FileExistsError(f"{root} already holds a {split} split. Remove it or choose another directory.")
    with translate_disk_errors(root):
        (root / "AttriSeqsTxt").mkdir(parents=True, exist_ok=True)
        partial, names = (
            root / f".partial-{subset.name}",
            [],
        )  # an interrupted split must not be mistaken for a complete one
        shutil.rmtree(partial, ignore_errors=True)
        for index in tqdm(range(sequences), desc=f"Generating {subset.name}", unit="sequence", disable=None):
            condition = list(CONDITIONS)[index % len(CONDITIONS)]
            names.append(f"{split}{index:05d}_{condition}")
            directory, boxes = partial / names[-1], []
            rng = np.random.default_rng([seed, split == "test", index])
            for number, (images, box) in enumerate(render_scene(rng, condition, range(0, frames * stride, stride))):
                for modality, image in zip(("visible", "infrared"), images, strict=True):
                    (directory / modality).mkdir(parents=True, exist_ok=True)
                    (directory / modality / f"{number:05d}.jpg").write_bytes(cv2.imencode(".jpg", image)[1].tobytes())
                boxes.append(box)
            np.savetxt(directory / "init.txt", boxes, fmt="%d", delimiter=",")
            flags = [str(int(name == condition)) for name in DATASETS["lasher"].attributes]
            (root / "AttriSeqsTxt" / f"{names[-1]}.txt").write_text(",".join(flags) + "\n")
        partial.rename(subset)
        listing.write_text("\n".join(names) + "\n")
