"""Train, run and score the GOLA RGB-T tracker."""

# Each command imports its own modules, so that --help and evaluate do not wait for PyTorch.

import argparse
import logging
import sys
from collections.abc import Callable
from dataclasses import MISSING, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from . import evaluate
from .annotations import DATASETS
from .commands.signals import exit_on_signals
from .config import DEVICES, PRECISIONS, PRESETS, SHIPPED, Recipe, Run

EXTRA_MODULES = ("av", "cv2", "matplotlib", "onnx", "onnxruntime", "onnxscript")


def _get_given_options(args: argparse.Namespace, settings: Any) -> dict[str, Any]:
    return {f.name: value for f in fields(settings) if (value := getattr(args, f.name)) is not None}


def _run_train(args: argparse.Namespace) -> None:
    run, recipe = (
        Run(**_get_given_options(args, Run)),
        replace(PRESETS[args.preset].recipe, **_get_given_options(args, Recipe)),
    )
    from .training.loop import train

    train(run, recipe)


def _run_merge(args: argparse.Namespace) -> None:
    from .export import merge

    merge(args.checkpoint, args.output, args.backbone)
    print(f"Wrote {args.output}")


def _run_halve(args: argparse.Namespace) -> None:
    from .export import convert_to_float16

    convert_to_float16(args.checkpoint, args.output, args.backbone)
    print(f"Wrote {args.output}")


def _run_export(args: argparse.Namespace) -> None:
    from .export import export_onnx

    error = export_onnx(args.checkpoint, args.output, args.backbone)
    print(f"Wrote {args.output}. In onnxruntime it is within {error:.1e} of PyTorch.")


def _run_track(args: argparse.Namespace) -> None:
    recording_options, optional, dataset_options = (
        (args.visible, args.box),
        (args.thermal, args.video, args.max_frames),
        (args.dataset, args.root),
    )
    if not (
        (all(recording_options) and not any(dataset_options))
        or (all(dataset_options) and not any(recording_options + optional))
    ):
        raise ValueError(
            "Give either --visible and --box, or --dataset and --root without --thermal, --video and --max-frames."
        )
    from .commands.recordings import track_dataset, track_recording
    from .data.files import validate_output_path
    from .export import load_network
    from .frames import Recording
    from .network.devices import configure_allocator
    from .tracker import Tracker

    recording = None
    if not args.dataset:
        validate_output_path(args.output, args.checkpoint)
        recording = Recording(args.visible, args.thermal)
    network = load_network(args.checkpoint, args.backbone)
    tracker = Tracker(network, args.device, args.precision, args.update_threshold, args.compile, args.int8)
    configure_allocator(tracker.device)
    if recording:
        track_recording(tracker, recording, args.box, args.output, args.video, args.max_frames)
    else:
        track_dataset(tracker, args.dataset, args.root, args.output, args.batch_size)
    print(f"Wrote {args.output}")


def _run_generate(args: argparse.Namespace) -> None:
    if bool(args.photos) != bool(args.outlines):
        raise ValueError("Give --photos and --outlines together, or neither.")
    from .data import collage, synthetic
    from .data.photos import read_photo_dataset

    render_scene = (
        partial(collage.render_scene, read_photo_dataset(args.photos, args.outlines, args.split))
        if args.photos
        else synthetic.render_scene
    )
    synthetic.generate(args.output, args.split, args.sequences, args.frames, args.stride, args.seed, render_scene)


def _run_label(args: argparse.Namespace) -> None:
    from .labelling.dataset import label_videos

    label_videos(args.visible, args.thermal, args.output, args.validation, args.test, args.device)


def _run_demo(args: argparse.Namespace) -> None:
    from .commands.demo import run_demo
    from .network.devices import choose_device, configure_allocator

    configure_allocator(choose_device(args.device))
    run_demo(args.output, args.backbone, args.scale, args.device, args.precision)


def _parse_box(text: str) -> list[float]:
    try:
        x, y, w, h = map(float, text.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not four numbers x,y,w,h, such as 199,108,17,45") from None
    return [x, y, w, h]


def _add_settings(parser: Any, settings: Any) -> None:
    """One option for each field of a dataclass. Options that are not given stay None."""
    for field in fields(settings):
        options: dict[str, Any] = {"required": field.default is MISSING, **field.metadata}
        if field.type is bool:
            options["action"] = "store_true"
        else:
            options.setdefault("type", field.type)
            if field.default not in (MISSING, None):
                options["help"] += f" ({field.default})"
        parser.add_argument(f"--{field.name.replace('_', '-')}", **options)


def build_parser() -> argparse.ArgumentParser:
    program = f"python -m {__package__}" if __name__ == "__main__" else "rgbt-tracker"
    parser = argparse.ArgumentParser(prog=program, description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, run: Callable, description: str, *parents: Any) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=description, description=description, parents=parents)
        subparser.set_defaults(run=run)
        return subparser

    backbone, checkpoint, machine, output = (argparse.ArgumentParser(add_help=False) for _ in range(4))
    backbone.add_argument("--backbone", metavar="NAME_OR_DIR", help="DINOv2's directory or name on the Hub")
    checkpoint.add_argument(
        "--checkpoint", type=Path, default=SHIPPED, help="a LoRAT, GOLA or merged file (the shipped tracker)"
    )
    machine.add_argument("--device", choices=DEVICES, default="auto")
    machine.add_argument("--precision", choices=PRECISIONS, default="auto")
    output.add_argument("--output", type=Path, required=True, help="the file to write, or a dataset's directory")

    add = add_command(
        "demo", _run_demo, "generate footage, train, track and score, on a CPU", backbone, machine
    ).add_argument
    add("--output", type=Path, default=Path("runs/demo"), help="the directory for everything (runs/demo)")
    add("--scale", type=float, default=1.0, help="multiplies the training data and steps (1)")

    add = add_command("generate", _run_generate, "write synthetic sequences in LasHeR's layout", output).add_argument
    add("--split", choices=("train", "test"), required=True)
    add("--sequences", type=int, required=True)
    add("--frames", type=int, required=True, help="in each sequence")
    add("--stride", type=int, default=1, help="time between frames (1)")
    add("--seed", type=int, default=0)
    add("--photos", type=Path, help="a directory of photographs to make the scenes from; without it they are painted")
    add("--outlines", type=Path, help="the objects in those photographs, in COCO's format")

    add = add_command("label", _run_label, "make model-labelled sequences from aligned videos", output).add_argument
    add("--visible", type=Path, required=True, help="a directory of videos")
    add("--thermal", type=Path, required=True, help="a directory of their thermal videos, under the same names")
    add("--validation", nargs="+", default=[], metavar="NAME", help="videos held out for choosing settings")
    add("--test", nargs="+", default=[], metavar="NAME", help="videos held out for the final scores")
    add("--device", choices=DEVICES, default="auto")

    train = add_command("train", _run_train, "train a tracker, or resume a run")
    _add_settings(train, Run)
    _add_settings(train.add_argument_group("recipe", "The defaults shown are those of --preset base."), Recipe)

    add_command("merge", _run_merge, "write one self-contained model", checkpoint, backbone, output)
    add_command("halve", _run_halve, "write a checkpoint in float16, at half its size", checkpoint, backbone, output)
    add_command("export", _run_export, "write the model as ONNX", checkpoint, backbone, output)

    add = add_command(
        "track", _run_track, "track one recording or a dataset", checkpoint, backbone, output, machine
    ).add_argument
    add("--visible", help="a video, a directory of frames, a stream's URL or a camera's index")
    add("--thermal", help="the same for the thermal camera; omit it if you have one camera")
    add(
        "--box",
        type=_parse_box,
        action="append",
        metavar="x,y,w,h",
        help="a target in the first frame; may be repeated",
    )
    add("--max-frames", type=int, help="stop after this many frames")
    add("--video", type=Path, help="also write the footage with its boxes, as .mp4 or .avi")
    add("--dataset", type=str.lower, choices=list(DATASETS), help="track this dataset's test sequences instead")
    add("--root", type=Path, help="the dataset's directory")
    add("--batch-size", type=int, default=1, help="sequences tracked at once (1)")
    add("--update-threshold", type=float, help="update the online template above this (0.84; 0.74 if compact)")
    add("--compile", action="store_true", help="use torch.compile and, on a GPU, CUDA graphs")
    add("--int8", action="store_true", help="round the linear layers to 8 bits, for speed on a CPU")

    evaluate.add_arguments(add_command("evaluate", evaluate.run, "score results against a dataset's annotations"))
    return parser


def main(argv: list[str] | None = None) -> None:
    args = build_parser().parse_args(argv)
    logging.basicConfig(format="%(message)s")
    logging.getLogger(__package__).setLevel(logging.INFO)
    try:
        with exit_on_signals():
            args.run(args)
    except ModuleNotFoundError as error:
        if (module := str(error.name).partition(".")[0]) not in EXTRA_MODULES:
            raise
        sys.exit(
            f"error: This command needs {module}, which comes with the tracker extra. "
            'Run pip install "gola-peft[tracker]", or pip install -e ".[tracker]" in a clone.'
        )
    except (ValueError, OSError) as error:
        sys.exit(f"error: {str(error).strip().splitlines()[-1]}")  # a loader's worker puts its traceback first
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
