"""Measure learning and forgetting for each method of continuing a LoRA. Executes missing runs, then reports."""

import argparse
import itertools
from pathlib import Path

import transformers

from .methods import METHODS
from .plots import plot_runs
from .report import print_tables
from .results import read_results
from .stages import STAGES, Benchmark
from .tasks import TASKS

parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
parser.add_argument(
    "--data",
    type=Path,
    default=Path("data"),
    help="directory with banking77/{train,test}.csv, clinc150/data_full.json, shakespeare.txt, superni/ and pacs/",
)
parser.add_argument(
    "--results",
    type=Path,
    default=Path(__file__).with_name("results.jsonl"),
    help="results file; new runs are appended",
)
parser.add_argument("--work", type=Path, default=Path("runs/quality"), help="cache directory of the source LoRAs")
parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=list(METHODS))
parser.add_argument(
    "--stages",
    nargs="*",
    choices=STAGES,
    default=STAGES,
    help="first: initial settings; search: tune them; seeds: repeat the best with more seeds. Pass none to only report",
)
parser.add_argument("--depth", type=int, help="search only this many of each method's settings, to save time")
parser.add_argument("--plot", type=Path, help="plot the runs to this file")
args = parser.parse_args()

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
try:
    benchmark = Benchmark(args.data, args.work, args.results, args.depth)
    for stage, method, task in itertools.product(args.stages, args.methods, args.tasks):
        benchmark.run_stage(stage, task, method)
except FileNotFoundError as error:
    parser.error(f"{error}. docs/quality.md says where to get the corpora for --data.")
runs = [run for run in read_results(args.results) if run["task"] in args.tasks]
print_tables(runs)
if args.plot:
    plot_runs(runs, args.plot)
