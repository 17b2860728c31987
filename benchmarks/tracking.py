"""Time GOLA-B from decoded frames to the box, against the authors' way of running it."""

import argparse
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from examples.rgbt_tracker.config import PATCH, SEARCH_FACTOR, TEMPLATE_FACTOR, UPDATE_THRESHOLD, Architecture
from examples.rgbt_tracker.data.boxes import (
    Mapping,
    clip,
    compute_cell_mask,
    enlarge_box,
    is_valid,
    to_corners,
    to_xywh,
)
from examples.rgbt_tracker.data.crops import compute_channel_means, crop, standardise
from examples.rgbt_tracker.data.synthetic import render_scene
from examples.rgbt_tracker.frames import stack_images
from examples.rgbt_tracker.network.devices import choose_device, configure_allocator
from examples.rgbt_tracker.network.model import Network
from examples.rgbt_tracker.tracker import Tracker

from .timing import print_table, time_interleaved

LASHER_SIZE = (630, 460)
GPU_BATCH = 32
BASELINE = "Baseline: merged, eager, under autocast"


class PlainNetwork(nn.Module):
    """A merged RGB-T network as the paper's code runs it: its token order, and every token through every block."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        self.qkv = nn.ModuleList()
        for block in network.blocks:
            fused = nn.Linear(network.architecture.width, 3 * network.architecture.width)
            fused.weight.data = torch.cat([part.weight.data for part in block.attn.qkv.values()])
            fused.bias.data = torch.cat([part.bias.data for part in block.attn.qkv.values()])
            self.qkv.append(fused)

    def embed(self, image: Tensor, types: Tensor) -> Tensor:
        net, grid = self.network, image.shape[-1] // PATCH
        tokens = F.conv2d(image, net.patch_embed.weight.view(-1, 3, PATCH, PATCH), net.patch_embed.bias, PATCH)
        return (tokens.permute(0, 2, 3, 1) + net.positions[:grid, :grid] + types).flatten(1, 2)

    def forward(self, templates: Tensor, masks: Tensor, search: Tensor) -> tuple[Tensor, Tensor]:
        table = self.network.token_type_embed.weight
        initial = [self.embed(templates[:, 0, m], table[masks[:, 0]]) for m in range(2)]
        online = [self.embed(templates[:, 1, m], table[2 + masks[:, 1]]) for m in range(2)]
        regions = [self.embed(search[:, m], table[4]) for m in range(2)]
        x = torch.cat([initial[0], regions[0], initial[1], regions[1], *online], dim=1)
        for block, qkv in zip(self.network.blocks, self.qkv, strict=True):
            q, k, v = qkv(block.norm1(x)).unflatten(-1, (3, block.heads, -1)).permute(2, 0, 3, 1, 4)
            x = x + block.scale1 * block.attn.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
            x = x + block.scale2 * block.mlp.fc2(F.gelu(block.mlp.fc1(block.norm2(x))))
        read = self.network.norm(x)[:, x.shape[1] // 2 :][:, : regions[1].shape[1]]
        return self.network.head(read.unflatten(1, (self.network.grid, -1)))


class PlainTracker:
    """The paper's tracking rule for one target, eager, with the templates embedded again for every frame."""

    def __init__(
        self,
        network: Network,
        frame: np.ndarray,
        box: np.ndarray,
        device: torch.device,
        autocast: torch.dtype | None = None,
        threshold: float = UPDATE_THRESHOLD,
    ) -> None:
        self.network, self.side = PlainNetwork(network).to(device), network.architecture.search_size
        self.device, self.autocast, self.threshold = device, autocast, threshold
        self.box, self.fill = to_corners(box), compute_channel_means(frame).to(device)
        self.window = torch.tensor(np.outer(np.hanning(network.grid), np.hanning(network.grid)), device=device)
        self.initial = self.online = self.template(frame, self.box, first=True)

    def template(self, frame: np.ndarray, box: np.ndarray, first: bool) -> tuple[Tensor, Tensor]:
        nominal = Mapping.from_context_factor(box, self.side // 2, TEMPLATE_FACTOR)
        pixels, effective = crop(frame, nominal, self.side // 2, compute_channel_means(frame).to(self.device))
        mask = compute_cell_mask((effective if first else nominal).to_crop(box), self.side // 2)
        return standardise(pixels), torch.from_numpy(mask).to(self.device)

    @torch.inference_mode()
    def update(self, frame: np.ndarray) -> np.ndarray:
        nominal = Mapping.from_context_factor(enlarge_box(self.box, 10), self.side, SEARCH_FACTOR)
        pixels, effective = crop(frame, nominal, self.side, self.fill)
        templates, masks = (torch.stack(pair)[None] for pair in zip(self.initial, self.online, strict=True))
        with torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None):
            logits, boxes = self.network(templates, masks, standardise(pixels)[None])
        best = (0.55 * logits[0].sigmoid() + 0.45 * self.window).argmax()
        box = clip(effective.to_image(boxes.view(-1, 4)[best].cpu().numpy() * self.side), *frame.shape[2:0:-1])
        if is_valid(box):
            self.box = box
        if logits.flatten()[best].sigmoid().item() > self.threshold:
            self.online = self.template(frame, box, first=False)
        return to_xywh(box)


def time_settings(network: Network, device: torch.device, half: str, rounds: int) -> Iterator[list[str]]:
    """Every case follows the same box in the same frame."""
    images, box = next(render_scene(np.random.default_rng(0), "SA", range(1)))
    frame, box = stack_images([cv2.resize(image, LASHER_SIZE) for image in images]), 2.4 * box
    plain = PlainTracker(deepcopy(network), frame, box, device, getattr(torch, half))

    def run_baseline_step() -> None:
        plain.box = to_corners(box)
        plain.update(frame)

    def step(tracker: Tracker, targets: list) -> None:
        for target in targets:
            target.box = to_corners(box)
        tracker.update_frames(targets, [frame] * len(targets))

    # A GPU races one setting at a time, so that a deadline during a compilation leaves the earlier rows.
    on_gpu = [[(batch, flags)] for flags in ((), ("compile",)) for batch in (1, GPU_BATCH)]
    on_cpu = [[(1, flags) for flags in ((), ("compile",), ("int8",), ("int8", "compile"))]]
    for group_index, settings in enumerate(on_gpu if device.type == "cuda" else on_cpu):
        cases: dict[str, Callable[[], object]] = {BASELINE: run_baseline_step}
        batches = {BASELINE: 1}
        for batch, flags in settings:
            tracker = Tracker(network, precision=half, **dict.fromkeys(flags, True))
            options = [f"--{flag}" for flag in flags] + [f"--batch-size {batch}"] * (batch > 1)
            name = f"`{' '.join(['track', *options])}`"
            cases[name] = partial(step, tracker, [tracker.start_frame(frame, box) for _ in range(batch)])
            batches[name] = batch
        rates = {name: batches[name] / seconds for name, seconds in time_interleaved(cases, rounds, 3, device).items()}
        for name, rate in rates.items():
            if name != BASELINE or not group_index:
                yield [name, f"{1000 / rate:.1f}", f"{rate:.2f}", f"{rate / rates[BASELINE]:.2f}×"]


def parse_sizes(description: str | None, rounds: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--depth", type=int, default=12, help="blocks (default: GOLA-B's %(default)s)")
    parser.add_argument("--width", type=int, default=768, help="a multiple of 64 (default: GOLA-B's %(default)s)")
    parser.add_argument("--rounds", type=int, default=rounds)
    return parser.parse_args()


def main() -> None:
    device = choose_device()
    args = parse_sizes(__doc__, 50 if device.type == "cuda" else 15)
    torch.manual_seed(0)  # the weights are random, since the work does not depend on their values
    network = Network(Architecture("random", args.depth, args.width, args.width // 64)).eval()
    configure_allocator(device)  # as `track` does
    half = "float16" if device.type == "cuda" else "bfloat16"
    print(f"Tracking with {args.depth} blocks of width {args.width} in {half} on {device}\n")
    print_table(
        ["Setting", "ms a frame", "Frames a second", "Speed-up"], time_settings(network, device, half, args.rounds)
    )


if __name__ == "__main__":
    main()
