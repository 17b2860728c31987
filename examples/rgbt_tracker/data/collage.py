"""Render scenes from photographs: objects are segmented, warped, relit and composited over other photographs.

Images have blue, green, red and thermal channels, from 0 to 255. The thermal one is synthesised from the colours.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from .boxes import to_corners
from .photos import ANIMATE_CATEGORIES, AnnotatedObject, PhotoDataset, read_photo
from .synthetic import Motion, create_oscillator

MAX_SIDE = 288  # of a frame
KNOTS = 5  # along each side of the grid that bends a picture


def _sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def _add_thermal_channel(rng: Generator, colours: np.ndarray, level: float, contrast: float) -> np.ndarray:
    """Add a channel that shows the picture's edges, but not its brightness: a mix of its colours, perhaps folded."""
    mix = rng.choice([-1, 1]) / 3 + rng.normal(0, 0.5) * rng.permutation([1, -1, 0])
    temperature: np.ndarray = cv2.transform(colours.astype(np.float32), mix[None])
    temperature -= temperature.mean()
    if rng.random() < 0.4:
        temperature = np.abs(temperature - rng.normal(0, 25)) * rng.choice([-1.3, 1.3])
        temperature -= temperature.mean()
    patches = cv2.resize(rng.normal(0, 14, (4, 4)).astype(np.float32), temperature.shape[::-1])
    return np.dstack([colours, cv2.convertScaleAbs((temperature * contrast + patches + level).clip(0))])


@dataclass
class Sprite:
    """A piece of a photograph at the size that it is shown at."""

    pixels: np.ndarray
    masks: np.ndarray  # two channels: the opacity, and what the box must enclose
    centre: np.ndarray
    size: np.ndarray  # of that box


def _render_mask(
    rng: Generator, subject: AnnotatedObject, shape: tuple[int, ...], origin: np.ndarray, scale: float
) -> np.ndarray:
    """The object's outline or, where it has only a box, a rounded shape that fills the box."""
    polygons = subject.polygons
    if not polygons:
        angles, power = np.linspace(0, 2 * np.pi, 25), rng.uniform(0.5, 1)
        circle = np.column_stack([np.cos(angles), np.sin(angles)])
        polygons = [subject.box[:2] + subject.box[2:] * (1 + np.sign(circle) * np.abs(circle) ** power) / 2]
    mask = np.zeros(shape[:2], dtype=np.uint8)
    points = [(((polygon - origin) * scale - 0.5) * 16).round().astype(np.int32) for polygon in polygons]
    return cv2.fillPoly(mask, points, (255,), cv2.LINE_8, 4)


def _sample_part_box(rng: Generator, subject: AnnotatedObject) -> np.ndarray:
    """The xywh box of a part of an object. Most are at its top, where heads are."""
    corner, full = subject.box[:2], subject.box[2:]
    size = np.minimum(full.min() * rng.uniform(0.3, 0.7) * np.array([1, rng.uniform(0.9, 1.4)]), full)
    points = np.concatenate(subject.polygons) if subject.polygons else (corner + full / 2)[None]
    centre = points[points[:, 1].argmin()] + (0, size[1] * rng.uniform(0.5, 0.7))
    if rng.random() < 0.35:
        centre = (points[rng.integers(len(points))] + corner + full / 2) / 2
    return np.concatenate([np.clip(centre - size / 2, corner, corner + full - size), size])


def _cut_sprite(
    rng: Generator, subject: AnnotatedObject, box: np.ndarray, size: float, temperature: float, ambient: float | None
) -> Sprite:
    """Cut the object out, with `box` of it scaled to `size`. Given their `ambient` heat, its surroundings come too."""
    photo, scale = read_photo(subject.photo), min(size / np.sqrt(box[2:].prod()), 1.3)
    extent = 2.2 * box[2:] if ambient is not None else np.full(2, 4 / scale)
    around = box if ambient is not None else subject.box
    origin = (around[:2] - extent).astype(int).clip(0, np.array(photo.shape[1::-1]) - 8)
    end = np.maximum((around[:2] + around[2:] + extent).astype(int), origin + 8)
    colours = photo[origin[1] : end[1], origin[0] : end[0]]
    colours = cv2.resize(colours, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    if rng.random() < 0.3:  # colour augmentation
        colours = cv2.transform(colours, np.eye(3)[rng.permutation(3)] * rng.uniform(0.6, 1.2))

    outline = _render_mask(rng, subject, colours.shape, origin, scale)
    pixels = _add_thermal_channel(rng, colours, temperature, rng.uniform(0.05, 0.5))
    x1, y1, x2, y2 = ((to_corners(box) - np.tile(origin, 2)) * scale).round().clip(0)
    enclosed, window = np.zeros_like(outline), np.s_[int(y1) : int(y2) + 1, int(x1) : int(x2) + 1]
    enclosed[window] = outline[window] if outline[window].any() else 255
    if ambient is None:
        opacity = cv2.GaussianBlur(outline, (0, 0), rng.uniform(0.4, 1.2) if subject.polygons else 1.5)
    else:
        pixels = np.where(
            outline[..., None], pixels, _add_thermal_channel(rng, colours, ambient, rng.uniform(0.1, 0.6))
        )
        opacity = np.full_like(outline, 255)
    x, y, *frame_size = cv2.boundingRect(enclosed)
    return Sprite(
        pixels, np.dstack([opacity, enclosed]), np.add((x, y), np.divide(frame_size, 2)), np.maximum(frame_size, 4)
    )


class AnimatedSprite:
    """A sprite with time-varying rotation, scale, elastic deformation and illumination."""

    def __init__(self, rng: Generator, sprite: Sprite, position: Motion, motion_scale: float) -> None:
        self.sprite, self.position = sprite, position
        self.turn = create_oscillator(rng, motion_scale * rng.choice([0.1, 0.4, 1.6], p=[0.5, 0.38, 0.12]), 160)
        self.growth, self.stretch = (
            create_oscillator(rng, 0.45 * motion_scale, 200),
            create_oscillator(rng, 0.3 * motion_scale, 90, 3),
        )
        self.bend = create_oscillator(rng, motion_scale * rng.uniform(0, 0.24), 60, 2 * KNOTS**2)
        self.slide = create_oscillator(rng, motion_scale * rng.uniform(0, 0.25), 80, 2 * KNOTS**2)
        self.light, self.tint = (
            create_oscillator(rng, motion_scale * rng.uniform(0, 0.8), 120, 9),
            create_oscillator(rng, 0.12 * motion_scale, 150, 4),
        )

    def render(self, frame: np.ndarray, time: float, fills_frame: bool = False) -> np.ndarray:
        """Blend the sprite into `frame`, and return its xywh box. `fills_frame` pads the sprite by reflection."""
        sprite, position, (wide, tall, shear) = self.sprite, self.position(time), self.stretch(time)
        rotation = cv2.getRotationMatrix2D((0, 0), np.degrees(self.turn(time)[0]), np.exp(self.growth(time)[0]))
        forward = rotation[:, :2] @ np.array([[np.exp(wide), shear / 2], [0, np.exp(tall / 2)]])
        full = np.array(frame.shape[1::-1])
        extent = np.maximum(sprite.centre, sprite.pixels.shape[1::-1] - sprite.centre)
        extent = full * 2 if fills_frame else np.abs(forward) @ (extent + 0.2 * sprite.size)
        start, end = (position - extent).astype(int).clip(0, full), (position + extent).astype(int).clip(0, full)
        if (size := end - start).min() < 2:
            return np.zeros(4)

        def upsample_field(values: np.ndarray, knots: int) -> np.ndarray:
            return cv2.resize(values.reshape(knots, knots, -1).astype(np.float32), size)

        backward = np.linalg.inv(forward)
        affine = np.column_stack([backward, backward @ (start + 0.5 - position) + sprite.centre - 0.5])
        source = cv2.transform(_GRID[: size[1], : size[0]], affine)
        source += upsample_field(self.bend(time).reshape(-1, 2) * sprite.size, KNOTS)
        masks = cv2.remap(sprite.masks, source, None, cv2.INTER_LINEAR)  # type: ignore[call-overload]
        if not fills_frame:  # the surface slides within the outline, as when an object turns away
            slide = np.pad(self.slide(time).reshape(KNOTS, KNOTS, 2)[1:-1, 1:-1], ((1, 1), (1, 1), (0, 0)))
            source += upsample_field(slide * sprite.size, KNOTS)
        pixels = cv2.remap(sprite.pixels, source, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)  # type: ignore[call-overload]
        light = np.exp(self.light(time)[:, None] * (1, 1, 1, 0.1) + self.tint(time))
        pixels = cv2.multiply(pixels, upsample_field(light, 3), dtype=cv2.CV_8U)

        region = frame[start[1] : end[1], start[0] : end[0]]
        opacity = masks[..., 0] * np.float32(1 / 255)
        region[:] = pixels if fills_frame else cv2.blendLinear(pixels, region, opacity, 1 - opacity)
        return np.add(cv2.boundingRect((masks[..., 1] > 127).view(np.uint8)), (*start, 0, 0))


_GRID = np.dstack(np.meshgrid(np.arange(MAX_SIDE), np.arange(MAX_SIDE))).astype(np.float32)


class Background:
    """A scaled photograph that pans behind the sprites."""

    def __init__(self, rng: Generator, photo: np.ndarray, ambient: float) -> None:
        photo = cv2.resize(photo, None, fx=(scale := rng.uniform(0.6, 1)), fy=scale)
        self.pixels, self.middle = (
            _add_thermal_channel(rng, photo, ambient, rng.uniform(0.1, 0.7)),
            rng.uniform(0.3, 0.7, 2),
        )
        self.pan, self.zoom = (
            create_oscillator(rng, _sample_log_uniform(rng, 0.05, 0.6), 200, 2),
            _sample_log_uniform(rng, 0.6, 1.5),
        )

    def render(self, size: np.ndarray, time: float) -> np.ndarray:
        corner = (self.middle + self.pan(time)) * self.pixels.shape[1::-1] - self.zoom * size / 2
        affine, flags = np.column_stack([self.zoom * np.eye(2), corner]), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(self.pixels, affine, size.tolist(), flags=flags, borderMode=cv2.BORDER_REFLECT)


class Camera:
    """A visible and a thermal sensor, misaligned, with time-varying exposure, blur and noise."""

    def __init__(self, rng: Generator, dark: bool, size: float) -> None:
        self.rng, self.size = rng, size
        self.gain = _sample_log_uniform(rng, 0.04, 0.8) if dark else rng.uniform(0.7, 1.15)
        self.exposure, self.haze = (
            create_oscillator(rng, rng.uniform(0, 0.55), 150),
            0 if dark else rng.choice([0, 0, 30, 60]),
        )
        self.saturation = rng.choice([0, 0.4, 1], p=[0.15, 0.2, 0.65])
        self.blurs = (_sample_log_uniform(rng, 0.15, 0.9), rng.uniform(0.4, 1.6))
        self.noise_levels = (rng.uniform(1, 4) if dark else _sample_log_uniform(rng, 0.5, 4), rng.uniform(0, 4))
        self.misalignment = np.column_stack([np.eye(2), rng.normal(0, 0.04 * size, 2)])

    def capture_images(self, scene: np.ndarray, time: float) -> list[np.ndarray]:
        height, width = scene.shape[:2]
        if self.rng.random() < 0.1:
            streak = np.zeros((11, 11), dtype=np.float32)
            tip = self.rng.normal(0, 0.06 * self.size, 2).clip(-5, 5).round().astype(int)
            cv2.line(streak, (5 - tip).tolist(), (5 + tip).tolist(), (1,))
            scene = cv2.filter2D(scene, -1, streak / streak.sum())
        colour = self.saturation * np.eye(3) + (1 - self.saturation) / 3
        gain = self.gain * np.exp(self.exposure(time)[0]) * (1 - self.haze / 128)
        visible = cv2.transform(scene, np.column_stack([gain * colour, np.zeros(3), np.full(3, self.haze + 3)]))
        thermal = cv2.warpAffine(scene[..., 3], self.misalignment, (width, height), borderMode=cv2.BORDER_REFLECT)
        images = []
        for image, blur, noise_level in zip((visible, thermal), self.blurs, self.noise_levels, strict=True):
            x, y = self.rng.integers(MAX_SIDE, size=2)
            noise = _NOISE[y : y + height, x : x + width, slice(None) if image.ndim == 3 else 0]
            images.append(
                cv2.addWeighted(cv2.GaussianBlur(image, (5, 5), blur), 1, noise, noise_level, 0, dtype=cv2.CV_8U)
            )
        return images


_NOISE = np.random.default_rng(0).standard_normal((2 * MAX_SIDE, 2 * MAX_SIDE, 3), dtype=np.float32)


def render_scene(
    photo_dataset: PhotoDataset, rng: Generator, condition: str, times: range
) -> Iterator[tuple[list[np.ndarray], np.ndarray]]:
    """Yield the images and the target's xywh box at each of `times`, in one random scene."""

    def sample_object(same_category_as: AnnotatedObject | None = None) -> AnnotatedObject:
        drawn = [
            photo_dataset.subjects[index]
            for index in rng.choice(len(photo_dataset.subjects), 30, p=photo_dataset.probabilities)
        ]
        return next(
            (each for each in drawn if same_category_as and each.category == same_category_as.category), drawn[0]
        )

    subject, ambient = sample_object(), rng.uniform(40, 150)
    temperature = ambient + (
        rng.normal(0, 8) if condition == "TC" else rng.uniform(25, 110) * rng.choice([1, 1, 1, -0.6])
    )
    has_parts = subject.category in ANIMATE_CATEGORIES and subject.box[2:].min() > 70
    box = _sample_part_box(rng, subject) if has_parts and rng.random() < 0.2 else subject.box
    keeps_background = rng.random() < (
        0.2 if subject.polygons else 0.5 if subject.category in ("head", "face") else 0.7
    )
    size = _sample_log_uniform(rng, 14, 36) if rng.random() < 0.2 else rng.uniform(38, 60)
    sprite = _cut_sprite(rng, subject, box, size, temperature, ambient if keeps_background else None)
    size = np.sqrt(sprite.size.prod())

    # In some scenes the target fills most of the frame.
    frame_scale = rng.uniform(1.15, 2.8, 2) if rng.random() < 0.18 else np.full(2, 4.4)
    frame_size = (frame_scale * (0.8 * sprite.size + 0.2 * size)).astype(int).clip(32, MAX_SIDE)
    path = create_oscillator(rng, 1, 200, 2)

    def get_target_position(time: float) -> np.ndarray:
        return frame_size / 2 + path(time) * np.minimum(0.3 * (frame_size - sprite.size), size)

    def create_nearby_path(extent: float, behind: bool) -> Motion:
        offset, rest = create_oscillator(rng, extent, 130, 2), rng.normal(0, 1, 2)
        rest *= (0.8 if behind else 0.9) / np.abs(rest).max()
        return lambda time: get_target_position(time) + (rest + offset(time)) * sprite.size

    def create_distractor(other: AnnotatedObject, temperature: float, scale: float, behind: bool) -> AnimatedSprite:
        return AnimatedSprite(
            rng,
            _cut_sprite(rng, other, other.box, scale * size, temperature, None),
            create_nearby_path(0.9 if behind else 0.55, behind),
            0.8,
        )

    target = AnimatedSprite(rng, sprite, get_target_position, rng.uniform(0.3, 1.15))
    scene_objects = [target]
    for _ in range(rng.integers(2, 5) if condition == "SA" else rng.integers(3)):
        similar = condition == "SA" or rng.random() < 0.3
        behind = not keeps_background and rng.random() < 0.8
        other = sample_object(subject if similar else None)
        sprite_animation = create_distractor(
            other, temperature + rng.normal(0, 15 if similar else 50), rng.uniform(0.7, 1.3 if behind else 1), behind
        )
        if behind or not keeps_background or rng.random() < 0.5:
            scene_objects.insert(0 if behind else len(scene_objects), sprite_animation)
    for _ in range(rng.integers(1, 3) if condition == "PO" else 0):
        scene_objects.append(create_distractor(sample_object(), ambient, rng.uniform(0.5, 1.1), False))

    photo = photo_dataset.photos[rng.integers(len(photo_dataset.photos))]
    background = None if keeps_background else Background(rng, read_photo(photo), ambient)
    camera = Camera(rng, condition == "LI", size)
    for time in times:
        scene = background.render(frame_size, time) if background else np.empty((*frame_size[::-1], 4), dtype=np.uint8)
        boxes = {
            sprite_animation: sprite_animation.render(scene, time, keeps_background and sprite_animation is target)
            for sprite_animation in scene_objects
        }
        yield camera.capture_images(scene, time), boxes[target]
