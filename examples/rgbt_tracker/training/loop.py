"""Train a tracker with GOLA or LoRA, in one process or in several under torchrun or Accelerate."""

import hashlib
import logging
import math
import os
from contextlib import nullcontext
from dataclasses import asdict, replace
from io import BytesIO
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from peft import get_peft_model_state_dict, set_peft_model_state_dict
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm import tqdm

import gola_peft

from ..config import PRESETS, Architecture, Recipe, Run
from ..data.crops import standardise
from ..data.files import translate_disk_errors, validate_output_path, write_atomically
from ..network.adapters import create_lora, load_adapter, to_checkpoint
from ..network.backbone import describe_backbone, resolve_weights_file
from ..network.checkpoints import read_checkpoint
from ..network.devices import choose_device, choose_dtype
from .losses import compute_tracking_losses
from .sampling import Samples, Sequence, build_calibration_batches, load_sequences, split_batch

log = logging.getLogger(__name__)

WEIGHTS, STATE, LOSSES = "tracker.safetensors", "state.pt", "losses.csv"
MIXED_PRECISIONS = {torch.float32: "no", torch.bfloat16: "bf16", torch.float16: "fp16"}
COLUMNS = ("step", "learning_rate", "score", "box", "penalty", "grad_norm")


def compute_learning_rate(step: int, recipe: Recipe) -> float:
    """Linear warm-up, then a half-cosine as long as the whole run, which training therefore stops short of."""
    peak, warmup = recipe.learning_rate, round(recipe.warmup * recipe.steps)
    if step < warmup:
        return peak * (0.001 + 0.999 * step / warmup)
    return peak * (0.01 + 0.99 * (1 + math.cos(math.pi * (step - warmup) / recipe.steps)) / 2)


def build_model(run: Run, recipe: Recipe) -> Any:
    torch.manual_seed(recipe.seed)
    gola = run.method in ("gola", "calibrated")
    if run.init is None:
        if gola:
            raise ValueError("GOLA continues a trained LoRA. Give --init LoRAT's file or one from --method visible.")
        preset = PRESETS[run.preset]
        full = describe_backbone(run.backbone or preset.backbone)
        shape = replace(full, depth=min(full.depth, preset.max_depth), search_size=preset.search_size)
        thermal = run.method != "visible"
        shape = replace(shape, thermal=thermal, compact=preset.compact, camera_tokens=thermal and preset.compact)
        return create_lora(shape, recipe.rank)
    start = read_checkpoint(run.init, run.backbone)
    if run.method == "visible" and start.architecture.is_tinted and start.kind != "merged":
        start = start.to_visible_lora()
    if start.kind not in ("lora", "gola" if gola else "lora") or (
        run.method == "visible" and start.architecture.thermal
    ):
        raise ValueError(
            f"--method {run.method} cannot continue {run.init}, a {start.kind} checkpoint for "
            f"{'RGB-T' if start.architecture.thermal else 'visible'} frames. Start from a visible-only LoRA."
        )
    return load_adapter(start if run.method == "visible" else start.with_thermal(), recipe, gola)


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return f"SHA-256 {hashlib.file_digest(file, 'sha256').hexdigest()[:12]}"


def describe_dataset(sequences: list[Sequence]) -> dict[str, Any]:
    data = hashlib.sha256()
    for sequence in sequences:
        data.update(os.fsencode(sequence.directories[0].parent.name) + sequence.boxes.tobytes())
    return {
        "sequence count": len(sequences),
        "dataset": f"the sequence names and boxes with SHA-256 {data.hexdigest()[:12]}",
    }


def describe_run(run: Run, recipe: Recipe, architecture: Architecture) -> dict[str, Any]:
    """Return the settings that a resumed run must match. Files are identified by their hash, not their path."""
    shape = f"{architecture.depth} blocks of width {architecture.width} on {architecture.search_size} pixels"
    return asdict(recipe) | {
        "method": run.method,
        "starting point": f"the --init with {_hash_file(run.init)}" if run.init else shape,
        "backbone": f"the DINOv2 with {_hash_file(resolve_weights_file(architecture.backbone))}",
    }


def read_state(output: Path) -> dict[str, Any] | None:
    """The saved state of the run in `output`, if it has taken a step."""
    path = output / STATE
    if not path.exists():
        if (output / WEIGHTS).exists():
            raise FileExistsError(f"{output} holds a tracker but no {STATE}. Choose another --output.")
        return None
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
        return state if state["rows"] else None
    except Exception as error:  # the unpickler raises arbitrary exception types
        raise ValueError(f"{path} is damaged or another program's. Restore it, or choose another --output.") from error


def create_accelerator(run: Run) -> Accelerator:
    """Return an `Accelerator` for the run's device and precision, in the process group that the launcher describes."""
    device = choose_device(run.device)
    mixed_precision = MIXED_PRECISIONS[choose_dtype(run.precision, device)]
    # Accelerate's state is process-wide, and would refuse a run whose device or precision differs from the last one's.
    AcceleratorState._reset_state(reset_partial_state=True)
    return Accelerator(cpu=device.type == "cpu", mixed_precision=mixed_precision, dynamo_backend="no")


class Trainer:
    """A PEFT model with its optimizer, and one step of training."""

    def __init__(self, model: Any, run: Run, recipe: Recipe, accelerator: Accelerator) -> None:
        self.model, self.run, self.recipe = model.to(accelerator.device).train(), run, recipe
        self.accelerator = accelerator
        for block in model.blocks:
            block.drop_path = recipe.drop_path
            if run.compile:
                block.compile(dynamic=model.architecture.camera_tokens)  # its micro-batches vary in size

        trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        exempt = {name for name in trained if name.endswith(".bias") or "token_type_embed" in name}
        groups = [
            {"params": [w for name, w in trained.items() if name not in exempt], "weight_decay": recipe.weight_decay},
            {"params": [w for name, w in trained.items() if name in exempt], "weight_decay": 0.0},
        ]
        self.weights = list(trained.values())
        self.prepared_model, self.optimizer = accelerator.prepare(model, torch.optim.AdamW(groups, fused=True))

    def step(self, step: int, batch: dict[str, Tensor]) -> dict[str, float]:
        """Run one optimizer step on this process's shard of a batch, and return a row of the log."""
        accelerator, rate = self.accelerator, compute_learning_rate(step, self.recipe)
        device = accelerator.device
        # Stochastic depth then needs no saved generator state to resume exactly.
        torch.manual_seed(hash((self.recipe.seed, step, accelerator.process_index)))
        micro_batches = split_batch(batch, self.run.micro_batch, device)
        positives = accelerator.reduce(batch["positives"].sum().float().to(device), "mean").clamp(min=1)

        totals = torch.zeros(3, device=device)
        for index, part in enumerate(micro_batches):
            templates, search = standardise(part["templates"]), standardise(part["search"])
            last = index == len(micro_batches) - 1
            with nullcontext() if last else accelerator.no_sync(self.prepared_model):
                logits, boxes = self.prepared_model(templates, part["masks"], search)
                losses = compute_tracking_losses(logits, boxes, part["box"], part["positives"]) / positives
                penalised = last and self.run.method == "gola"
                penalty = gola_peft.orthogonal_loss(self.model) if penalised else losses.new_zeros(())
                accelerator.backward(losses.sum() + penalty)
            totals += torch.cat([losses, penalty[None]]).detach()

        norm = accelerator.clip_grad_norm_(self.weights, self.recipe.max_grad_norm)
        *means, grad_norm = torch.cat([accelerator.reduce(totals, "mean"), norm[None]]).tolist()
        # Under float16 the scaler expects some gradients to overflow, and skips those steps.
        if not math.isfinite(sum(means) + (0 if accelerator.scaler else grad_norm)):
            raise ValueError(
                f"Training diverged at step {step + 1}. Lower --learning-rate, or use another --precision."
            )
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        return dict(zip(COLUMNS, (step + 1, rate, *means, grad_norm), strict=True))

    def save(self, settings: dict[str, Any], rows: list[str]) -> None:
        if rows:  # before the state file, which marks a run as finished
            to_checkpoint(self.model).save(self.run.output / WEIGHTS)
        adapter = get_peft_model_state_dict(self.model, save_embedding_layers=False)
        scaler = self.accelerator.scaler.state_dict() if self.accelerator.scaler else {}
        state = {"adapter": adapter, "optimizer": self.optimizer.state_dict(), "scaler": scaler}
        content = BytesIO()  # given a file, torch.save reports a full disk as a failed assertion
        torch.save(state | {"settings": settings, "rows": rows}, content)
        with write_atomically(self.run.output / STATE) as partial:
            partial.write_bytes(content.getbuffer())

    def resume(self, state: dict[str, Any], settings: dict[str, Any], alternatives: dict[str, Any]) -> list[str]:
        """Load a state that has these settings or their alternatives, and return its log: a row for each step."""
        for name, value in settings.items():
            saved = state["settings"].get(name, value)  # older states lack the backbone and the dataset
            if saved not in (value, alternatives.get(name, value)):
                raise ValueError(
                    f"{self.run.output} holds a run whose {name} is {saved}, not {value}. "
                    "Repeat its command to resume it, or choose another --output."
                )
        set_peft_model_state_dict(self.model, state["adapter"])
        self.optimizer.load_state_dict(state["optimizer"])
        if state["scaler"] and self.accelerator.scaler:
            self.accelerator.scaler.load_state_dict(state["scaler"])
        log.info("Resuming %s after step %d", self.run.output, len(state["rows"]))
        return state["rows"]


def train(run: Run, recipe: Recipe) -> Path:
    """Train, or resume the run in `run.output`, and return the path of the tracker's checkpoint."""
    validate_output_path(run.output / WEIGHTS, run.init)
    accelerator = create_accelerator(run)
    process_index, process_count = accelerator.process_index, accelerator.num_processes
    if recipe.batch_size % process_count:
        raise ValueError(f"--batch-size {recipe.batch_size} must be a multiple of the {process_count} processes.")
    state, model = read_state(run.output), build_model(run, recipe)
    sequences = load_sequences(run.root, model.architecture.modalities)
    extra_sequences = load_sequences(run.extra_root, model.architecture.modalities) if run.extra_root else []
    samples = Samples(sequences, model.architecture, recipe, extra_sequences)
    settings = describe_run(run, recipe, model.architecture) | describe_dataset(sequences + extra_sequences)
    if run.method == "calibrated":
        gola_peft.repartition(model.to(accelerator.device), build_calibration_batches(samples))
    trainer = Trainer(model, run, recipe, accelerator)
    # An older state describes the same dataset without the sequences whose first image is corrupt.
    older = describe_dataset([sequence for sequence in sequences if not sequence.first_is_corrupt])
    rows = trainer.resume(state, settings, older) if state else []
    del state

    steps, size = range(len(rows), recipe.steps), recipe.batch_size
    batch_indices = [range(step * size + process_index, (step + 1) * size, process_count) for step in steps]
    pin = accelerator.device.type == "cuda"
    loader = DataLoader(samples, batch_sampler=map(list, batch_indices), num_workers=run.workers, pin_memory=pin)
    is_main_process = accelerator.is_main_process
    with translate_disk_errors(run.output):
        run.output.mkdir(parents=True, exist_ok=True)
    with (
        translate_disk_errors(run.output / LOSSES),
        (run.output / LOSSES if is_main_process else Path(os.devnull)).open("w", buffering=1) as losses,
        tqdm(
            desc=run.method, total=recipe.steps, initial=len(rows), disable=not is_main_process, mininterval=1
        ) as progress,
    ):
        print(",".join(COLUMNS), *rows, sep="\n", file=losses)
        if is_main_process and not rows:
            trainer.save(settings, rows)  # records the settings, and fails early if it cannot be written
        for step, batch in zip(steps, loader, strict=True):
            row = trainer.step(step, batch)
            rows.append(",".join(f"{value:.7g}" for value in row.values()))
            print(rows[-1], file=losses)
            progress.set_postfix(score=row["score"], box=row["box"], refresh=False)
            progress.update()
            if is_main_process and (len(rows) % run.save_every == 0 or len(rows) == recipe.steps):
                trainer.save(settings, rows)
    # If DDP outlives the process group, it joins gloo's threads while holding the GIL that they may need.
    del trainer
    accelerator.free_memory()
    accelerator.wait_for_everyone()
    accelerator.end_training()
    return run.output / WEIGHTS
