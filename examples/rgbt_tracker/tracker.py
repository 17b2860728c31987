"""Track targets frame by frame.

>>> tracker = Tracker(load_network())
>>> target = tracker.start(visible, thermal, (x, y, w, h))
>>> x, y, w, h = tracker.update(target, next_visible, next_thermal)

With one camera, leave the thermal images out.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .config import COMPACT_UPDATE_THRESHOLD, LOST_THRESHOLD, UPDATE_THRESHOLD
from .data.boxes import (
    Mapping,
    clip,
    compute_cell_mask,
    enlarge_box,
    get_centre,
    get_sides,
    is_valid,
    to_corners,
    to_xywh,
)
from .data.crops import (
    compute_channel_means,
    compute_search_mapping,
    compute_template_mapping,
    get_crop_function,
    standardise,
)
from .data.proposals import crop_patch, propose_box
from .data.smoothing import smooth_box
from .frames import add_placeholder_thermal, stack_images
from .network import onednn
from .network.devices import choose_device, choose_dtype
from .network.fused import fuse_network
from .network.model import Network

WINDOW_WEIGHT = 0.45
MIN_SEARCH_SIDE = 10
# A compact tracker updates its online template only in every fifth frame, and finds that frame's box without it.
# Otherwise each template would inherit the error of the one before.
TEMPLATE_UPDATE_INTERVAL = 5
VELOCITY_RATE = 0.3  # the weight of the latest displacement in the moving average
VELOCITY_DECAY = 0.85  # for each frame in which the target is lost
REDETECTION_THRESHOLD = 0.7  # the confidence that moves a lost target to a proposed location
# Lost frames before the whole frame is searched. Most occlusions end sooner, and a search can select a similar object.
REDETECTION_DELAY = 12
PROPOSAL_RANKS = 8  # the proposals that successive lost frames cycle through
_UNSET: Any = object()  # not None, which is what cv2.imread returns for a file that it cannot read


@dataclass
class Target:
    """The tracker's state for one object."""

    box: np.ndarray  # the last box that was not empty
    size: tuple[int, ...]  # the frames' width and height
    fill: Tensor  # the first frame's channel means
    tokens: Tensor  # the embedded templates, initial then online
    first_box: np.ndarray
    first_tokens: Tensor
    age: int = 0  # frames since the first
    confidence: float = 1.0
    # A compact tracker's latest score without its online template. It caps `confidence`, since that template can drift.
    first_template_score: float = 1.0
    cameras: int = 2  # how many views the first frame had
    lost_frame_count: int = 0  # consecutive frames, up to the latest, in which the target was not found
    velocity: np.ndarray = field(default_factory=lambda: np.zeros(2))  # pixels a frame
    patch: np.ndarray = field(default_factory=lambda: np.zeros(0))  # the pixels of the latest template's box

    @property
    def is_lost(self) -> bool:
        """Whether the target was not found in the latest frame. Its box is then only an estimate."""
        return self.lost_frame_count > 0


class Tracker:
    """Runs a merged network on any number of targets.

    The online template is updated whenever confidence exceeds `update_threshold`, so 1 turns it off. By default
    that is the paper's 0.84, or 0.74 for a compact network.
    `compile` fuses kernels with `torch.compile` and, on a GPU, replays each step as a CUDA graph.
    `int8` rounds the linear layers to 8 bits, which is slightly less accurate, and faster on a CPU with AVX-512 VNNI.
    """

    def __init__(
        self,
        network: Network,
        device: str = "auto",
        precision: str = "auto",
        update_threshold: float | None = None,
        compile: bool = False,
        int8: bool = False,
    ) -> None:
        if update_threshold is None:
            update_threshold = COMPACT_UPDATE_THRESHOLD if network.architecture.compact else UPDATE_THRESHOLD
        if not 0 <= update_threshold <= 1:
            raise ValueError(f"The update threshold is a confidence. Give one from 0 to 1, not {update_threshold}.")
        self.device, self.architecture = choose_device(device), network.architecture
        dtype = choose_dtype(precision, self.device)
        self.network = fuse_network(network, dtype, int8, packed=onednn.is_fast(self.device, dtype)).to(self.device)
        if int8 and self.device.type == "cpu" and not onednn.is_fast(self.device, torch.int8):
            logging.getLogger(__name__).warning("Without AVX-512 VNNI, --int8 can be much slower. Try without it.")
        self.update_threshold, self.crop = update_threshold, get_crop_function(self.architecture)
        hann = torch.from_numpy(np.hanning(network.grid)).float().to(self.device)  # PyTorch's is not quite symmetric
        self.margin = int(
            self.architecture.compact
        )  # the window is zero at the edge, so those cells are rarely selected
        hann = hann[self.margin : len(hann) - self.margin]
        self.window = torch.outer(hann, hann).flatten()
        self.compiled = (
            torch.compile(self._select_best_cells, mode="reduce-overhead", dynamic=False) if compile else None
        )
        self.max_batch_size = 0

    def start(self, visible: np.ndarray, thermal: ArrayLike = _UNSET, box: ArrayLike = _UNSET) -> Target:
        """Begin with an xywh box in a pair of images: RGB for visible, grey or RGB of any depth for thermal.

        With one camera, call `start(image, box)`.
        """
        if box is _UNSET:
            thermal, box = _UNSET, thermal
        if box is _UNSET:
            raise TypeError("start needs a box: call start(visible, thermal, box) or start(image, box).")
        return self.start_frame(stack_images([visible] if thermal is _UNSET else [visible, thermal]), box)

    def update(self, target: Target, visible: np.ndarray, thermal: np.ndarray = _UNSET) -> np.ndarray:
        """Return the target's xywh box in the next image or pair of images, and set its `confidence`."""
        return self.update_frames([target], [stack_images([visible] if thermal is _UNSET else [visible, thermal])])[0]

    @torch.inference_mode()
    def start_frame(self, frame: np.ndarray, box: ArrayLike) -> Target:
        cameras, size, xywh = len(frame), frame.shape[2:0:-1], np.asarray(box, dtype=float)
        frame = self._adapt_modalities(frame)
        if xywh.shape != (4,) or not np.isfinite(xywh).all():
            description = xywh.tolist() if xywh.size <= 8 else f"an array of shape {xywh.shape}"
            raise ValueError(f"A box is four finite numbers, x, y, w and h, not {description}.")
        corners = clip(to_corners(xywh), *size)
        if get_sides(corners).min() < 1:
            raise ValueError(
                f"The box {','.join(f'{v:g}' for v in xywh)} is empty or outside the {size[0]}×{size[1]} frame. "
                "Give x,y,w,h in pixels: the top-left corner, then the width and the height."
            )
        pixels, _, effective = self._crop_template(frame, corners)
        tokens = self._embed(pixels, effective.to_crop(corners))
        fill, patch = self._compute_padding_colour(frame), crop_patch(frame, corners)
        return Target(corners, size, fill, tokens, corners, tokens.clone(), cameras=cameras, patch=patch)

    @torch.inference_mode()
    def update_frames(self, targets: Sequence[Target], frames: Sequence[np.ndarray]) -> np.ndarray:
        """Advance several targets, each in its own frame, as one batch. Returns their xywh boxes."""
        for target, frame in zip(targets, frames, strict=True):
            if self.architecture.thermal and len(frame) != target.cameras:
                raise ValueError(
                    f"The target began with {target.cameras} camera(s), and this frame has {len(frame)}. "
                    "Give the thermal image every time or never."
                )
        frames = [self._adapt_modalities(frame) for frame in frames]
        for target, frame in zip(targets, frames, strict=True):
            if (size := frame.shape[2:0:-1]) != target.size:
                raise ValueError(f"The frame size changed from {target.size} to {size}. Give frames of one size.")
        self.max_batch_size = max(self.max_batch_size, len(targets))
        boxes = np.zeros((len(targets), 4))
        for camera_count in {len(frame) for frame in frames}:  # a batch has one shape
            indices = [index for index, frame in enumerate(frames) if len(frame) == camera_count]
            boxes[indices] = self._update_batch([targets[i] for i in indices], [frames[i] for i in indices])
        return to_xywh(boxes)

    def _update_batch(self, targets: list[Target], frames: list[np.ndarray]) -> list[np.ndarray]:
        regions = [self._predict_box(target) for target in targets]
        boxes, confidences = self._search_regions(targets, frames, regions)
        is_overdue = [target.lost_frame_count >= REDETECTION_DELAY for target in targets]
        lost_indices = np.flatnonzero((confidences < LOST_THRESHOLD) & is_overdue)
        if self.architecture.compact and len(lost_indices):
            lost_targets, lost_frames = [targets[i] for i in lost_indices], [frames[i] for i in lost_indices]
            proposals = list(map(self._propose_box, lost_targets, lost_frames))
            results = self._search_regions(lost_targets, lost_frames, proposals)
            for index, box, confidence in zip(lost_indices, *results, strict=True):
                if confidence > REDETECTION_THRESHOLD:
                    boxes[index], confidences[index] = box, confidence
        return list(map(self._update_target, targets, frames, boxes, confidences.tolist()))

    def _predict_box(self, target: Target) -> np.ndarray:
        """Extrapolate the last box by one frame, keeping its centre in the frame."""
        shift = np.clip(get_centre(target.box) + target.velocity, 0, target.size) - get_centre(target.box)
        return target.box + np.tile(shift, 2)

    def _propose_box(self, target: Target, frame: np.ndarray) -> np.ndarray:
        radius = np.sqrt(get_sides(target.box).prod()) * (2 + target.lost_frame_count / 5)
        return propose_box(
            frame, target.patch, target.box, radius, (target.lost_frame_count - REDETECTION_DELAY) % PROPOSAL_RANKS
        )

    def _search_regions(
        self, targets: list[Target], frames: list[np.ndarray], regions: list[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Run the network on a crop around each box in `regions`. Returns the best boxes and their confidences."""
        side = self.architecture.search_size
        crops = [
            self.crop(
                frame,
                compute_search_mapping(self.architecture, enlarge_box(region, MIN_SEARCH_SIDE)),
                side,
                target.fill,
            )
            for target, frame, region in zip(targets, frames, regions, strict=True)
        ]
        # A compiled step has one shape, so a batch that shrinks as sequences end is padded instead.
        slots = [slot % len(targets) for slot in range(self.max_batch_size if self.compiled else len(targets))]
        tokens = torch.stack([self._select_template_tokens(targets[s]) for s in slots])
        search = torch.stack([crops[s][0] for s in slots]).to(self.device, non_blocking=True)
        # The copy to the CPU is the only host-device synchronisation.
        rows = (self.compiled or self._select_best_cells)(tokens, standardise(search)).cpu().numpy()[: len(targets)]
        if not np.isfinite(rows).all():
            raise ValueError("The network's output is not finite. Use --precision float32.")
        boxes = [effective.to_image(row[:4] * side) for (_, effective), row in zip(crops, rows, strict=True)]
        return np.array(boxes), rows[:, 4]

    def _select_template_tokens(self, target: Target) -> Tensor:
        return (
            target.first_tokens
            if self.architecture.compact and self._is_template_update_frame(target)
            else target.tokens
        )

    def _is_template_update_frame(self, target: Target) -> bool:
        """Whether the target's next frame can become its online template."""
        return (
            (target.age + 1) % TEMPLATE_UPDATE_INTERVAL == 0 if self.architecture.compact else self.architecture.thermal
        )

    def _update_target(self, target: Target, frame: np.ndarray, box: np.ndarray, confidence: float) -> np.ndarray:
        """Move the target to the box that the network found, and return the box to report."""
        is_lost = confidence < LOST_THRESHOLD
        if self.architecture.compact and is_lost:
            shift = get_centre(self._predict_box(target)) - get_centre(target.box)
            shift = np.clip(shift, -target.box[:2], target.size - target.box[2:])  # clipping would shrink the box
            box, target.velocity = target.box + np.tile(shift, 2), VELOCITY_DECAY * target.velocity
        elif self.architecture.compact:
            box = smooth_box(box, confidence, target.box, target.first_box)
            displacement = get_centre(box) - get_centre(target.box)
            if not target.is_lost and (np.abs(displacement - target.velocity) < 1.5 * get_sides(box)).all():
                target.velocity = target.velocity + VELOCITY_RATE * (displacement - target.velocity)
        box = clip(box, *target.size)
        if is_valid(box):
            target.box = box
        is_reliable = confidence > self.update_threshold and not (self.architecture.compact and is_lost)
        if self._is_template_update_frame(target) and is_reliable and get_sides(box).min() >= 1:
            target.patch = crop_patch(frame, box)
            pixels, nominal, _ = self._crop_template(frame, box)
            half = len(target.tokens) // 2
            target.tokens[half:] = self._embed(pixels, nominal.to_crop(box))[half:]
        if self.architecture.compact and self._is_template_update_frame(target):
            target.first_template_score = confidence
        target.age, target.confidence = target.age + 1, min(confidence, target.first_template_score)
        target.lost_frame_count = target.lost_frame_count + 1 if is_lost else 0
        return box

    def _adapt_modalities(self, frame: np.ndarray) -> np.ndarray:
        """Return `frame` with the modality count that the network accepts."""
        modalities = self.architecture.modalities
        if len(frame) < modalities and not self.architecture.camera_tokens:
            return add_placeholder_thermal(frame, self.architecture.compact)
        return frame[:modalities]

    def _select_best_cells(self, tokens: Tensor, search: Tensor) -> Tensor:
        """For each sample, the box and the confidence of the cell that scores best under the window: (batch, 5)."""
        logits, boxes = self.network.predict_cells(tokens, search, self.margin)
        cells = torch.cat([boxes, logits.sigmoid()[..., None]], dim=-1).flatten(1, 2)
        best = torch.lerp(cells[..., 4], self.window, WINDOW_WEIGHT).argmax(dim=1)
        return cells.take_along_dim(best[:, None, None], dim=1)[:, 0]

    def _crop_template(self, frame: np.ndarray, box: np.ndarray) -> tuple[Tensor, Mapping, Mapping]:
        nominal = compute_template_mapping(self.architecture, box)
        pixels, effective = self.crop(
            frame, nominal, self.architecture.template_size, self._compute_padding_colour(frame)
        )
        return pixels.to(self.device, non_blocking=True), nominal, effective

    def _compute_padding_colour(self, frame: np.ndarray) -> Tensor:
        """The colour that pads a crop, on the device where crops are cut."""
        return compute_channel_means(frame).to("cpu" if self.architecture.compact else self.device, non_blocking=True)

    def _embed(self, pixels: Tensor, foreground: np.ndarray) -> Tensor:
        """Embed one crop as both the initial and the online template."""
        mask = torch.from_numpy(compute_cell_mask(foreground, self.architecture.template_size))
        masks = mask.to(self.device, non_blocking=True).expand(1, self.architecture.templates, -1, -1)
        return self.network.embed_templates(standardise(pixels)[None, None], masks)[0]
