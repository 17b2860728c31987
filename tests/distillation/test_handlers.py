"""Output handlers: adding one, and masked logits in plain tensors."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from gola_peft import drift
from gola_peft.distillation.handlers import base

from ..helpers import get_trainable_parameters
from ..training.calibrated import build_calibrated, sample_noise

CONTRIBUTING_PAGE = Path(__file__).resolve().parents[2] / "docs" / "contributing.md"
FEATURES = sample_noise(128, 16)


class DepthModel(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.log_scale = nn.Linear(16, 8), 0.0

    def forward(self, features):
        return {"predicted_depth": (self.layer(features) + self.log_scale).exp(), "loss_terms": features}


class MaskedClassifier(nn.Module):
    def __init__(self, fill_value):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.head, self.fill_value = nn.Linear(16, 32), nn.Linear(32, 6), fill_value

    def forward(self, features, is_masked):
        return self.head(self.layer(features).tanh()).masked_fill(is_masked, self.fill_value)


def test_handler_from_contributing_page_is_used(monkeypatch):
    monkeypatch.setattr(base, "_handlers", list(base._handlers))
    (source,) = re.findall(r"```py\n(.*?)```", CONTRIBUTING_PAGE.read_text("utf-8"), re.S)
    exec(source, {"__package__": "gola_peft.distillation.handlers"})
    model = build_calibrated(DepthModel, {"target_modules": ["layer"]}, [{"features": FEATURES}])
    model.get_base_model().log_scale = 0.5
    assert drift(model) == pytest.approx(0.5**2, rel=1e-4)


def measure_forgetting(fill_value, is_masked):
    examples = [{"features": FEATURES, "is_masked": is_masked}]
    model = build_calibrated(lambda: MaskedClassifier(fill_value), {"target_modules": ["layer"]}, examples)
    outputs_before = model(FEATURES, is_masked).detach()
    optimizer, new_features = torch.optim.AdamW(get_trainable_parameters(model), 1e-2), sample_noise(32, 16, shift=1)
    for _ in range(30):
        F.cross_entropy(model(new_features, torch.tensor(False)), new_features[:, :6].argmax(1)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return (model(FEATURES, is_masked).detach() - outputs_before)[~is_masked].square().mean().item(), drift(model)


@pytest.mark.parametrize("fill_value", [-1e3, -1e4, -1e9, torch.finfo().min])
@pytest.mark.parametrize("masked_fraction", [0.01, 0.7])
def test_masked_logits_of_any_fill_value_give_same_run(fill_value, masked_fraction):
    is_masked = torch.rand(128, 6, generator=torch.Generator().manual_seed(0)) < masked_fraction
    expected = measure_forgetting(-torch.inf, is_masked)
    assert measure_forgetting(fill_value, is_masked) == pytest.approx(expected, rel=1e-4) and expected[1] > 1e-3


def test_large_negative_regression_outputs_are_not_masked():
    def build_regressor():
        torch.manual_seed(0)
        regressor = nn.Sequential(nn.Linear(16, 8), nn.Linear(8, 1))
        regressor[1].bias.data.fill_(-5e4)
        return regressor

    model = build_calibrated(build_regressor, {"target_modules": ["0"]}, [{"input": FEATURES}])
    model.get_base_model()[1].bias.data *= 1.5
    assert drift(model) == pytest.approx(0.5**2, rel=1e-3)
