"""Measure the effect of the orthogonality penalty on a single synthetic layer, at widths from 384 to 14336."""

import math
from collections.abc import Iterator

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn

from gola_peft import GOLAConfig, from_lora, orthogonal_loss

from .timing import print_table

OUT_FEATURES = 256
LATENT_SIZE = 256
STEP_COUNT = 150
PENALTY_VARIANTS = {  # (orth_weight, whether the training loop adds `orthogonal_loss`)
    "No penalty": (0, False),
    "Default": (GOLAConfig.orth_weight, False),
    "The paper's, through `orthogonal_loss`": (GOLAConfig.orth_weight, True),
}


def train_model(
    model: nn.Module, mixing_matrix: Tensor, target_matrix: Tensor, explicit_penalty: bool = False
) -> float:
    """Fit `model` to a linear map of random latents, and return the mean squared error of the last 10 steps.

    Args:
        model: Maps (batch_size, width) to (batch_size, OUT_FEATURES).
        mixing_matrix: Maps latents to inputs. Shape (LATENT_SIZE, width).
        target_matrix: Maps latents to targets. Shape (LATENT_SIZE, OUT_FEATURES).
        explicit_penalty: Whether to add `orthogonal_loss` to the loss.
    """
    generator = torch.Generator().manual_seed(0)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3 * (384 / mixing_matrix.shape[1]) ** 0.5, fused=True)
    losses = []
    for _ in range(STEP_COUNT):
        latents = torch.randn(32, LATENT_SIZE, generator=generator)
        loss = (model(latents @ mixing_matrix) - latents @ target_matrix).square().mean()
        total_loss = loss + orthogonal_loss(model) if explicit_penalty else loss
        total_loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return sum(losses[-10:]) / 10


def compute_lora_a_norm(model: nn.Module) -> float:
    lora_a = next(
        parameter for name, parameter in model.named_parameters() if "lora_A" in name and parameter.requires_grad
    )
    return float(lora_a.detach().norm())


def measure_table_rows() -> Iterator[list[object]]:
    for width in (384, 768, 4096, 14336):
        torch.manual_seed(0)
        spectrum = nn.functional.normalize(torch.arange(1.0, LATENT_SIZE + 1) ** -0.5, dim=0)[:, None]
        mixing_matrix = spectrum * torch.randn(LATENT_SIZE, width)
        old_target, target_shift = (
            spectrum * torch.randn(LATENT_SIZE, 32) @ torch.randn(32, OUT_FEATURES) / math.sqrt(32) for _ in range(2)
        )

        def build_base(width: int = width) -> nn.Module:
            layer = nn.Linear(width, OUT_FEATURES, bias=False)
            nn.init.zeros_(layer.weight)
            return nn.Sequential(layer)

        lora = get_peft_model(build_base(), LoraConfig(r=64, lora_alpha=64, target_modules=["0"]))  # type: ignore[arg-type]
        train_model(lora, mixing_matrix, old_target)
        row: list[object] = [width]
        for penalty_weight, explicit_penalty in PENALTY_VARIANTS.values():
            model = get_peft_model(build_base(), from_lora(lora, orth_weight=penalty_weight))  # type: ignore[arg-type]
            initial_norm = compute_lora_a_norm(model)
            loss = train_model(model, mixing_matrix, old_target + target_shift, explicit_penalty)
            row.append(f"{loss:.3f} / {compute_lora_a_norm(model) / initial_norm:.2f}")
        yield row


def main() -> None:
    print("Loss on the new task / ‖A‖ after training over ‖A‖ before\n")
    print_table(["Width", *PENALTY_VARIANTS], measure_table_rows())


if __name__ == "__main__":
    main()
