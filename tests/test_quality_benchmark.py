"""The quality benchmark's logic, on synthetic runs and a tiny model."""

import math

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.quality import stages
from benchmarks.quality.methods import METHODS
from benchmarks.quality.methods.method import SearchAxis
from benchmarks.quality.methods.published import compute_residual_directions
from benchmarks.quality.plots import plot_runs
from benchmarks.quality.report import print_tables
from benchmarks.quality.results import filter_runs, read_results
from benchmarks.quality.runs import execute_run
from benchmarks.quality.samples import IGNORE_INDEX, concatenate_samples, pad_samples, select_samples
from benchmarks.quality.selection import search_settings, select_best_baseline, select_best_runs
from benchmarks.quality.source_lora import build_initial_heads, draw_calibration_samples, train_source_lora
from benchmarks.quality.targets import Comparison, evaluate_targets
from benchmarks.quality.tasks import TASKS, ChatTask
from benchmarks.quality.tasks.task import Task, TaskOutputs


def make_metrics(old_score, new_score, loss=1.0):
    return {"old": old_score, "new": new_score, "forgotten": 100 - old_score, "old_loss": loss, "new_loss": loss}


def make_run(task, method, old_score, new_score, seed=0, loss=1.0, **settings):
    splits = {split: make_metrics(old_score, new_score, loss) for split in ("validation", "test")}
    return {"task": task, "method": method, "settings": settings, "seed": seed, "seconds": 1.0, **splits}


def test_search_tunes_each_setting_until_the_score_stops_improving():
    evaluated_settings = []

    def evaluate_settings(settings):
        evaluated_settings.append((settings["a"], settings["b"]))
        return make_run("vision", "lora", -abs(settings["a"] - 4), -abs(settings["b"] - 1), **settings)

    assert search_settings({"a": SearchAxis(range(8), 2), "b": SearchAxis(range(8), 3)}, evaluate_settings)[
        "settings"
    ] == {"a": 4, "b": 1}
    assert evaluated_settings == [(2, 3), (3, 3), (4, 3), (5, 3), (4, 4), (4, 2), (4, 1), (4, 0)]


def test_best_runs_are_selected_by_validation_score_of_the_tuning_seed():
    runs = [
        make_run("vision", "lora", 99, 99, loss=math.nan, rate=0),
        make_run("vision", "lora", 90, 90, rate=1) | {"test": make_metrics(100, 100)},
        make_run("vision", "lora", 100, 100, seed=1, rate=1),
        make_run("vision", "lora", 95, 90, rate=2),
        make_run("vision", "lora", 50, 50, seed=1, rate=3),
        make_run("vision", "lora", 90, 95, loss=0.5, rate=3),
    ]
    assert select_best_runs(runs, "vision", "lora") == [runs[5], runs[4]]


def test_best_baseline_uses_no_more_old_data_than_gola():
    old_scores = {"lora": 50, "olora": 60, "distillation": 70, "replay": 80, "calibrated": 90, "self": 90}
    runs = [make_run("language", method, old_score, 90) for method, old_score in old_scores.items()]
    assert select_best_baseline(runs, "language", "inputs") == "distillation"
    assert select_best_baseline(runs, "language", "none") == "olora"


@pytest.mark.parametrize(
    ("gola_score", "baseline_score", "expected_ratio"), [(99, 96, 0.25), (101, 99, 0.25), (100, 102, 1), (99, 100, 4)]
)
def test_forgetting_ratio_clamps_forgetting_to_the_task_resolution(gola_score, baseline_score, expected_ratio):
    runs_by_method = ([make_run("vision", "any", old_score, 90)] for old_score in (gola_score, baseline_score))
    assert Comparison("vision", *runs_by_method).compute_forgetting_ratio() == pytest.approx(expected_ratio)


def make_complete_results(old_score, new_score):
    scores_by_method = {
        "calibrated": (old_score, new_score),
        "self": (old_score, new_score),
        "distillation": (90, 96),
        "lora": (50, 96),
    }
    return [
        make_run(task, method, old_score, new_score + seed - 1, seed)
        for task in TASKS
        for method, (old_score, new_score) in scores_by_method.items()
        for seed in range(3)
    ]


def test_targets_are_reported_as_met_missed_or_incomplete():
    assert [target.is_met for target in evaluate_targets(make_complete_results(96, 95.5))] == [True] * 7
    assert [target.is_met for target in evaluate_targets(make_complete_results(89, 94.5))] == [False] * 7
    incomplete_runs = [run for run in make_complete_results(96, 96) if run["task"] != "chat"]
    assert [target.is_met for target in evaluate_targets(incomplete_runs)] == [None, None, None, None, True, None, True]


def test_report_prints_drift_correlations_and_writes_the_plot(tmp_path, capsys):
    runs = make_complete_results(96, 96)
    runs[0]["trace"] = [[1, 0.1, 1.0, 0.3], [2, 0.2, 2.0, 0.2], [3, 0.9, 2.5, 0.1]]
    print_tables(runs)
    assert "| 3 | 0.1 to 0.9 | 1 to 2.5 | 1.00 | -1.00 |" in capsys.readouterr().out
    plot_runs(runs, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").stat().st_size


def test_resumed_benchmark_executes_only_missing_runs(tmp_path, monkeypatch):
    executed_seeds = []

    def execute_fake_run(task, method_class, settings, seed, record_trace):
        executed_seeds.append(seed)
        return {
            "validation": make_metrics(90 if method_class is METHODS["inflora"] else 50, -abs(settings["rate"] - 2e-3))
        }

    def run_all_stages():
        benchmark = stages.Benchmark(tmp_path, tmp_path, results_path)
        for stage in stages.STAGES:
            for method in ("lora", "inflora", "olora"):
                benchmark.run_stage(stage, "vision", method)
        return read_results(results_path)

    monkeypatch.setattr(stages, "execute_run", execute_fake_run)
    monkeypatch.setattr(stages, "_load_task_cached", lambda *args: None)
    results_path = tmp_path / "results.jsonl"
    runs = run_all_stages()
    assert [run["method"] for run in filter_runs(runs, seed=2)] == ["inflora"]
    results_path.write_text("".join(results_path.read_text().splitlines(True)[:-1]))
    executed_seeds.clear()
    assert run_all_stages() == runs
    assert executed_seeds == [2]


def test_select_samples_removes_padding_added_by_concatenation():
    short_samples = pad_samples(input_ids=[[5]], attention_mask=[[1]], labels=[[7, 8]])
    long_samples = pad_samples(input_ids=[[1, 2, 3]], attention_mask=[[1, 1, 1]], labels=[[4, 5, 6, 7]])
    torch.testing.assert_close(select_samples(concatenate_samples([long_samples, short_samples]), [1]), short_samples)


def test_chat_score_depends_only_on_the_answer_prefix():
    labels = torch.tensor(
        [[IGNORE_INDEX, 1, 2, 3, 4], [IGNORE_INDEX, 1, 2, 3, 4], [1, 2, 3, IGNORE_INDEX, IGNORE_INDEX]]
    )
    predictions = torch.tensor([[0, 1, 2, 3, 0], [0, 1, 2, 0, 4], [1, 2, 3, 0, 0]])
    outputs = TaskOutputs(torch.nn.functional.one_hot(predictions).float(), labels, ())
    assert ChatTask.compute_scores(object.__new__(ChatTask), outputs).tolist() == [100, 0, 100]


def test_inflora_directions_lie_outside_the_principal_subspace_of_old_inputs():
    old_moment = torch.tensor([100.0, 50, 0.1, 0.2, 0.3]).diag()
    new_moment = torch.tensor([90.0, 80, 1, 9, 2]).diag()
    torch.testing.assert_close(
        compute_residual_directions(old_moment, new_moment, 2, 0.95).abs(), torch.eye(5)[3:], atol=1e-4, rtol=0
    )


class CountingTask(Task):
    """Each domain cycles through its own eight tokens, in sequences of unequal length."""

    domains, rank = ("first", "second", "third"), 4
    batch_size = 16
    source_step_count = 20
    step_count = 10
    calibration_sample_count = 8
    learning_rate = 2e-2
    compute_outputs = ChatTask.compute_outputs

    def load_splits(self, data_directory):
        splits = {}
        for offset, domain in zip((0, 8, 16), self.domains, strict=True):
            sequences = [
                offset + torch.arange(start_index, start_index + 3 + start_index % 3) % 8 for start_index in range(16)
            ]
            input_ids = [sequence[:-1] for sequence in sequences]
            labels = [sequence[1:] for sequence in sequences]
            samples = pad_samples(input_ids=input_ids, attention_mask=[*map(torch.ones_like, input_ids)], labels=labels)
            splits[domain] = dict.fromkeys(("train", "validation"), samples)
        return splits

    def load_base_model(self):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        return LlamaForCausalLM(LlamaConfig(vocab_size=24, initializer_range=0.2, **sizes))

    def compute_scores(self, outputs):
        return -outputs.compute_losses()


@pytest.fixture(scope="module")
def counting_task(tmp_path_factory):
    task = CountingTask(None, tmp_path_factory.mktemp("work") / "prior")
    train_source_lora(task)
    return task


def get_initial_settings(method):
    return {name: axis.initial_value for name, axis in METHODS[method].get_search_axes(CountingTask).items()}


def test_distillation_loss_is_near_zero_until_the_student_changes(counting_task):
    method = METHODS["distillation"](counting_task, get_initial_settings("distillation"), 0)
    model = method.prepare_first_model(draw_calibration_samples(counting_task, "first", 0))
    model = method.prepare_next_model(model, draw_calibration_samples(counting_task, "second", 0), "third")
    heads = build_initial_heads(counting_task, model, 0)
    assert max(method.compute_extra_loss(model, heads).item() for _ in range(8)) < 5e-3
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    assert method.compute_extra_loss(model, heads).item() > 0.5


@pytest.mark.parametrize(
    ("method", "overrides"), [("distillation", {}), ("distillation", {"clipping": "apart"}), ("replay", {})]
)
def test_replay_baselines_forget_less_than_lora(counting_task, method, overrides):
    baseline_metrics, lora_metrics = (
        execute_run(counting_task, METHODS[name], get_initial_settings(name) | overrides, 0, ("validation",))[
            "validation"
        ]
        for name in (method, "lora")
    )
    assert baseline_metrics["forgotten"] < 0.8 * lora_metrics["forgotten"]


@pytest.mark.parametrize("name", ["inflora", "olora"])
def test_published_baselines_initially_match_the_source_lora_logits(counting_task, name):
    samples = draw_calibration_samples(counting_task, "first", 0)
    models = (
        METHODS[name](counting_task, get_initial_settings(name), 0).prepare_first_model(samples),
        counting_task.load_source_lora(),
    )
    torch.testing.assert_close(*(model(samples["input_ids"]).logits for model in models), atol=1e-4, rtol=0)
