"""Time a calibrated step, with replay and gradient projection, against plain LoRA and LoRA with distillation."""

import argparse
import io
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.nn import functional as F

from gola_peft import from_lora

from .step import ATTENTION_IMPLEMENTATION
from .timing import DEVICE, measure_peak_megabytes, print_table, time_interleaved

CALIBRATION_SAMPLE_COUNT = 64


class Case(NamedTuple):
    name: str
    model_class: Any
    config: Any
    rank: int
    batch_size: int
    sequence_length: int = 0  # 0 for images
    dtype: torch.dtype = torch.bfloat16  # of the base model; float32 disables autocast

    def build_base(self) -> Any:
        torch.manual_seed(0)
        with DEVICE:
            return self.model_class.from_config(
                self.config, dtype=self.dtype, attn_implementation=ATTENTION_IMPLEMENTATION
            )

    def build_batch(self, sample_count: int) -> dict[str, Tensor]:
        if self.sequence_length:
            return {
                "input_ids": torch.randint(
                    3, self.config.vocab_size, (sample_count, self.sequence_length), device=DEVICE
                )
            }
        return {"pixel_values": torch.randn(sample_count, 3, 224, 224, device=DEVICE, dtype=self.dtype)}


def build_cases() -> list[Case]:
    def get_model_sizes(hidden_size: int, block_count: int, intermediate_size: int) -> dict[str, Any]:
        sizes = {"hidden_size": hidden_size, "num_hidden_layers": block_count, "intermediate_size": intermediate_size}
        return sizes | {"num_attention_heads": hidden_size // 64}

    causal_lm_class = transformers.AutoModelForCausalLM
    classifier_class = transformers.AutoModelForSequenceClassification
    small_vocabulary_llama, large_vocabulary_llama = (
        transformers.LlamaConfig(**get_model_sizes(512, 6, 1408), vocab_size=vocabulary_size, use_cache=False)
        for vocabulary_size in (8000, 150_000)
    )
    bert = transformers.BertConfig(
        **get_model_sizes(384, 6, 1536), num_labels=77, hidden_dropout_prob=0, attention_probs_dropout_prob=0
    )
    vit = transformers.ViTConfig(**get_model_sizes(384, 12, 1536), num_labels=10)
    # The other cases do not saturate a GPU, so there they measure kernel launch overhead.
    large_llama = transformers.LlamaConfig(**get_model_sizes(2048, 8, 5632), vocab_size=32_000, use_cache=False)
    cases = [
        Case("Llama, 8,000 tokens known", causal_lm_class, small_vocabulary_llama, 16, 16, 128),
        Case("Llama, 150,000 tokens known", causal_lm_class, large_vocabulary_llama, 16, 16, 64),
        Case("ViT-S", transformers.AutoModelForImageClassification, vit, 16, 16),
        Case("Small BERT", classifier_class, bert, 16, 32, 64),
        Case("Small BERT, short rows", classifier_class, bert, 64, 16, 16),
    ]
    if DEVICE.type == "cuda":
        cases.insert(0, Case("Llama of width 2048", causal_lm_class, large_llama, 16, 48, 256))
    return cases


def make_distillation_loss(model: Any, batch: dict[str, Tensor]) -> Callable[[], Tensor]:
    """Return a function that computes the distillation loss on `batch`. Teacher outputs are precomputed, untimed."""

    def compute_outputs() -> tuple[Tensor, Tensor]:
        output = model(**batch, output_hidden_states=True)
        return output.logits.float().log_softmax(-1), F.normalize(torch.stack(output.hidden_states[1:]).float(), dim=-1)

    with torch.no_grad():
        teacher_log_probs, teacher_states = compute_outputs()

    def compute_loss() -> Tensor:
        student_log_probs, student_states = compute_outputs()
        return F.kl_div(student_log_probs, teacher_log_probs, reduction="batchmean", log_target=True) + F.mse_loss(
            student_states, teacher_states
        )

    return compute_loss


def make_training_step(
    model: Any, case: Case, compute_extra_loss: Callable[[], Tensor] | None = None
) -> tuple[Callable[[], None], float]:
    """Return a function that runs a step, and the megabytes of model and optimizer state kept between steps."""
    optimizer = torch.optim.AdamW(
        [parameter for parameter in model.train().parameters() if parameter.requires_grad], 1e-4, fused=True
    )
    batch = case.build_batch(case.batch_size)
    is_causal_lm = case.model_class is transformers.AutoModelForCausalLM
    labels = (
        batch["input_ids"] if is_causal_lm else torch.arange(case.batch_size, device=DEVICE) % case.config.num_labels
    )

    def run_step() -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=case.dtype != torch.float32):
            loss = model(**batch, labels=labels).loss
            loss = loss + compute_extra_loss() if compute_extra_loss else loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    run_step()
    serialized_state = io.BytesIO()
    # A serialized GOLA model includes the projection bases, the replay samples and the teacher targets.
    torch.save((None if compute_extra_loss else model, optimizer.state_dict()), serialized_state)
    return run_step, serialized_state.tell() / 1e6


def measure_table_rows(cases: list[Case], round_count: int) -> Iterator[list[object]]:
    for case in cases:
        config = LoraConfig(r=case.rank, target_modules="all-linear", init_lora_weights=False)
        lora, distillation_model = (get_peft_model(case.build_base(), config) for _ in range(2))
        gola = get_peft_model(
            case.build_base(), from_lora(lora, calibration=[case.build_batch(CALIBRATION_SAMPLE_COUNT)])
        )
        steps_and_megabytes = {
            "lora": make_training_step(lora, case),
            "distillation": make_training_step(
                distillation_model,
                case,
                make_distillation_loss(distillation_model, case.build_batch(case.batch_size // 8)),
            ),
            "gola": make_training_step(gola, case),
        }
        seconds = time_interleaved(
            {name: run_step for name, (run_step, _) in steps_and_megabytes.items()}, round_count, 0, DEVICE
        )
        megabytes = {
            name: steps_and_megabytes[name][1] + measure_peak_megabytes(steps_and_megabytes[name][0])
            for name in ("lora", "gola")
        }
        time_ratios = [f"{seconds[name] / seconds['lora']:.2f}" for name in ("gola", "distillation")]
        batch_shape = f"{case.batch_size} × {case.sequence_length or 197}"
        memory_cells = f"{megabytes['lora']:.0f}", f"{megabytes['gola'] / megabytes['lora']:.2f}"
        yield [case.name, case.rank, batch_shape, f"{1e3 * seconds['lora']:.0f}", *time_ratios, *memory_cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--float32", action="store_true", help="for a CPU without bf16 instructions")
    parser.add_argument("--skip", help="skip the cases whose name contains this string")
    args = parser.parse_args()
    cases = [case for case in build_cases() if not (args.skip and args.skip in case.name)]
    if args.float32:
        cases = [case._replace(dtype=torch.float32) for case in cases]
    header = [
        "Model",
        "r",
        "Rows × tokens",
        "LoRA ms",
        "Calibrated GOLA",
        "Distillation",
        "LoRA's peak MB",
        "GOLA's peak",
    ]
    print_table(header, measure_table_rows(cases, args.rounds))


if __name__ == "__main__":
    main()
