"""DeepSpeed training through Trainer, in two processes on the CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def worker_results(tmp_path_factory):
    pytest.importorskip("deepspeed")
    directory = tmp_path_factory.mktemp("deepspeed")
    launcher_command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous_options = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    # DeepSpeed needs ninja on PATH.
    executable_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "PATH": executable_path}
    command = [*launcher_command, *rendezvous_options, "-m", "tests.training.deepspeed_worker", directory]
    subprocess.run(command, check=True, timeout=600, env=environment)
    return json.loads((directory / "results-0.json").read_text())


@pytest.mark.parametrize("zero_stage", ["1", "2"])
def test_penalty_is_resampled_each_step_and_resume_is_exact(zero_stage, worker_results):
    stage_results = worker_results[zero_stage]
    assert (
        len(set(stage_results["penalties"])) == 6 and stage_results["resumed penalties"] == stage_results["penalties"]
    )
    assert stage_results["resumed error"] == 0
    assert stage_results["saved error"] < 1e-5 and stage_results["exported error"] < 1e-5


def test_automatic_and_explicit_penalties_match_ddp(worker_results):
    errors = [worker_results["1"]["ddp error"], worker_results["2"]["ddp error"], worker_results["explicit error"]]
    assert max(errors) < 1e-3 * worker_results["output change"]


@pytest.mark.parametrize("case", ["no zero", "bf16", "bf16 with float32 gradients"])
def test_replay_with_per_rank_calibration_matches_ddp_and_keeps_replicas_equal(case, worker_results):
    drift_reduction = worker_results["no replay drift"] - worker_results["ddp drift"]
    assert abs(worker_results[case]["drift"] - worker_results["ddp drift"]) < 0.05 * drift_reduction
    assert not worker_results[case]["replicas differ"]


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("different crucial ranks", "not trained with"),
        ("zero-3", "ZeRO-3"),
        ("zero-3 calibrated", "ZeRO-3"),
    ],
)
def test_mismatched_checkpoint_and_zero_3_raise(case, message, worker_results):
    assert message in worker_results[case]
