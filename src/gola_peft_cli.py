"""The `gola-peft` command. It is outside the package so that argument parsing and --help do not import torch."""

import argparse
import sys
from collections.abc import Sequence


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gola-peft",
        description="Convert, export, merge and inspect adapters for Group Orthogonal Low-Rank Adaptation.",
        epilog="SRC is a directory or a Hub id. DST must be new or empty: nothing is ever overwritten.",
    )
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(
        name: str, summary: str, source_description: str, has_destination: bool = True
    ) -> argparse.ArgumentParser:
        command_parser = subparsers.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        command_parser.add_argument("source", metavar="SRC", help=f"directory or Hub id of {source_description}")
        if has_destination:
            command_parser.add_argument("destination", metavar="DST", help="a new or empty directory")
        command_parser.add_argument("--subfolder", metavar="PATH", help="the adapter's subdirectory in SRC")
        command_parser.add_argument("--revision", metavar="NAME", help="branch, tag or commit of SRC on the Hub")
        return command_parser

    convert_parser = add_command(
        "convert", "partition a trained LoRA into a GOLA adapter, without its base model", "a LoRA"
    )
    convert_parser.epilog = "Train the result with PeftModel.from_pretrained(base, DST, is_trainable=True)."
    convert_parser.add_argument("--rank", dest="r", type=int, metavar="R", help="add new ranks, up to this many")
    convert_parser.add_argument("--crucial-ranks", type=int, metavar="K", help="ranks to freeze (default: about r / 4)")
    convert_parser.add_argument(
        "--num-groups", type=int, metavar="N", help="groups of the other ranks (default: up to 8)"
    )
    convert_parser.add_argument(
        "--orth-weight", type=float, metavar="WEIGHT", help="weight of the penalty; 0 turns it off"
    )
    convert_parser.add_argument(
        "--seed", type=int, help="seed for grouping and for the penalty's sampling (default: 0)"
    )
    convert_parser.add_argument("--component", metavar="NAME", help="part of a diffusers LoRA to convert, such as unet")

    export_parser = add_command(
        "export", "write a GOLA adapter as plain LoRA, for PEFT, vLLM and llama.cpp", "a GOLA adapter"
    )
    export_parser.add_argument(
        "--component", metavar="NAME", help="write diffusers' format, for this part (such as unet)"
    )

    merge_parser = add_command(
        "merge", "write a merged model that transformers loads without PEFT", "a GOLA or LoRA adapter"
    )
    merge_parser.add_argument("--base", metavar="MODEL", help="the unquantised base (default: the adapter's own)")
    merge_parser.add_argument(
        "--dtype", choices=["auto", "float32", "bfloat16", "float16"], default="auto", help="default: the base's"
    )

    inspect_parser = add_command(
        "inspect", "show how redundant an adapter is, and what training did", "a GOLA or LoRA adapter", False
    )
    inspect_parser.epilog = "A LoRA is shown as `convert` would partition it."
    inspect_parser.add_argument(
        "--against", metavar="EARLIER", help="an earlier adapter, to show what has changed since"
    )
    inspect_parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    inspect_parser.add_argument("--plot", metavar="FILE", help="plot the ranks to a new .png, .svg or .pdf file")
    inspect_parser.add_argument(
        "--layer", metavar="NAME", help="the layer of the plot's t-SNE (default: the middle one)"
    )
    inspect_parser.add_argument("--component", metavar="NAME", help="part of a diffusers LoRA to inspect, such as unet")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = {name: value for name, value in vars(_build_parser().parse_args(argv)).items() if value is not None}
    try:
        from gola_peft.cli import commands

        getattr(commands, f"run_{options.pop('command')}")(**options)
    except BrokenPipeError:
        return 141
    except (ValueError, OSError, ImportError) as error:
        print("gola-peft: error:", *str(error).split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
