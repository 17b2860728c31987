"""Run by torchrun for test_distributed.py: train each case on half of the batch, and save the results."""

import gc
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from peft import get_peft_model
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from gola_peft import GOLAConfig, last_penalty, orthogonal_loss, repartition

from ..helpers import TOKENS, build_gola, build_llama, get_trainable_parameters, list_factors

CASES = [
    "ddp",
    "ddp checkpointed",
    "ddp explicit",
    "fsdp",
    "fsdp checkpointed",
    "fsdp explicit",
    "fsdp new",
    "ddp calibrated",
    "fsdp calibrated",
    "ddp repartitioned",
    "ddp calibrated checkpointed",
    "ddp calibrated static",
    "fsdp calibrated checkpointed",
    "ddp new repartitioned",
    "ddp new repartitioned static",
    "ddp new repartitioned in a subgroup, with a hook",
]


def build_case_model(case):
    settings = {"orth_weight": 0.007, "orth_channels": 8}
    lora_settings = {
        "target_modules": ["q_proj", "down_proj"],
        "rank_pattern": {"q_proj": 12},
    }  # 9 ranks shard unevenly
    if "new" in case:
        return get_peft_model(
            build_llama(), GOLAConfig(**lora_settings, **settings, init_lora_weights="repartitioned" not in case)
        )
    if "calibrated" in case:
        settings["calibration"], lora_settings["modules_to_save"] = [{"input_ids": TOKENS.flip(1)}], ["lm_head"]
    return build_gola(lora=lora_settings, **settings)


def train_case_model(model, input_ids, case):
    optimizer = torch.optim.SGD(get_trainable_parameters(model), 0.1, momentum=0.9, weight_decay=0.01)
    for step in range(3):
        if "repartitioned" in case and step == 1:
            # Pass the unwrapped model, as a Trainer callback does.
            repartition(getattr(model, "module", model), optimizer=optimizer)
        optimizer.zero_grad()
        loss = model.train()(input_ids=input_ids, labels=input_ids).loss
        (loss + orthogonal_loss(model) if "explicit" in case else loss).backward()
        optimizer.step()


def record_and_allreduce(state, bucket):
    group, hook_calls = state
    hook_calls.append(bucket.index())
    return allreduce_hook(group, bucket)


def train_with_per_rank_calibration(rank):
    """Return the weights of replicas that were calibrated on different examples."""
    model = build_gola(calibration=[{"input_ids": TOKENS.flip(rank)[rank:] // (rank + 1)}])
    train_case_model(DistributedDataParallel(model), TOKENS.chunk(2)[rank], "")
    return [*model.parameters()]


def main(output_directory):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    for case in CASES:
        model = parallel_model = build_case_model(case)
        torch.manual_seed(rank)
        if "checkpointed" in case:
            model.gradient_checkpointing_enable({"use_reentrant": True})
            model.enable_input_require_grads()
        if "fsdp" in case:
            for module in (*model.get_base_model().model.layers, model):
                fully_shard(module)
        else:
            process_group = dist.new_group([0, 1]) if "subgroup" in case else None
            parallel_model = DistributedDataParallel(model, process_group=process_group, static_graph="static" in case)
        hook_calls = []
        if "hook" in case:
            parallel_model.register_comm_hook((process_group, hook_calls), record_and_allreduce)
        gc.freeze()  # as data loaders do, to limit the memory of forked workers
        train_case_model(parallel_model, TOKENS.chunk(2)[rank], case)
        assert len(hook_calls) == 3 * ("hook" in case)
        model.save_pretrained(output_directory / case, is_main_process=rank == 0)
        redundant_weights = [factor.redundant.detach() for factor in list_factors(model)]
        redundant_weights = [
            tensor.full_tensor() if isinstance(tensor, DTensor) else tensor for tensor in redundant_weights
        ]
        torch.save((redundant_weights, last_penalty(model)), output_directory / f"{case}-{rank}.pt")
    torch.save(train_with_per_rank_calibration(rank), output_directory / f"per-rank calibration-{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
