import os
import subprocess
import sys

import pytest
import torch
from peft import PeftModel

from gola_peft import last_penalty

from ..helpers import TOKENS, build_llama, compute_outputs, compute_relative_error, flatten_ranks
from .distributed_worker import CASES, build_case_model, train_case_model


@pytest.fixture(scope="module")
def results_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("two-processes")
    launcher_command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous_options = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [*launcher_command, *rendezvous_options, "-m", "tests.training.distributed_worker", directory]
    subprocess.run(command, check=True, timeout=300, env=environment)
    return directory


@pytest.mark.parametrize("case", CASES)
def test_two_process_training_matches_single_process(case, results_directory):
    (rank_0_weights, rank_0_penalty), (rank_1_weights, rank_1_penalty) = (
        torch.load(results_directory / f"{case}-{rank}.pt", weights_only=True) for rank in (0, 1)
    )
    assert all(map(torch.equal, rank_0_weights, rank_1_weights)) and rank_0_penalty == rank_1_penalty

    single_process_model = build_case_model(case)
    redundant_before = flatten_ranks(single_process_model, "redundant")
    train_case_model(single_process_model, TOKENS, case)
    saved_model = PeftModel.from_pretrained(build_llama(), results_directory / case)
    # A new adapter gains crucial ranks.
    redundant_before = (
        redundant_before if redundant_before.shape == flatten_ranks(single_process_model, "redundant").shape else 0
    )
    assert (
        compute_relative_error(
            flatten_ranks(saved_model, "redundant") - redundant_before,
            flatten_ranks(single_process_model, "redundant") - redundant_before,
        )
        < 1e-4
    )
    assert compute_relative_error(compute_outputs(saved_model), compute_outputs(single_process_model)) < 1e-5
    assert rank_0_penalty == pytest.approx(last_penalty(single_process_model), rel=1e-5)
    if "new" not in case and "repartitioned" not in case:
        assert torch.equal(flatten_ranks(saved_model, "crucial"), flatten_ranks(single_process_model, "crucial"))


def test_per_rank_calibration_keeps_replicas_equal(results_directory):
    rank_0_weights, rank_1_weights = (
        torch.load(results_directory / f"per-rank calibration-{rank}.pt", weights_only=True) for rank in (0, 1)
    )
    assert all(map(torch.equal, rank_0_weights, rank_1_weights))
