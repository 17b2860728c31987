"""The loss on logits is the KL divergence."""

import pytest
import torch
from torch.nn import functional as F

from gola_peft.distillation.handlers.logits import LogitsHandler
from gola_peft.distillation.targets import TeacherTarget

from ..helpers import compute_relative_error
from ..training.calibrated import sample_noise

HANDLER = LogitsHandler()


@pytest.mark.parametrize("perturbation_scale", [1e-4, 1e-2, 300.0])
def test_distillation_loss_and_gradient_are_accurate_at_extreme_divergence(perturbation_scale):
    teacher_logits = sample_noise(3, 1, 40)
    teacher_logits[..., 0] -= perturbation_scale
    student_logits = (teacher_logits + perturbation_scale * sample_noise(3, 1, 40, shift=0.1)).requires_grad_()
    expected = F.kl_div(student_logits.double().log_softmax(-1), teacher_logits.double().softmax(-1), reduction="sum")
    actual = HANDLER.compute_distillation_loss(
        student_logits,
        TeacherTarget(torch.zeros(3, 1).long(), torch.ones(3, 1), *HANDLER.compress_teacher_output(teacher_logits)),
    ).sum()
    assert actual.item() == pytest.approx(expected.item(), rel=1e-2)
    assert compute_relative_error(*(torch.autograd.grad(loss, student_logits)[0] for loss in (actual, expected))) < 1e-2


def test_logit_distillation_loss_matches_kl_divergence():
    teacher_logits, student_logits = sample_noise(3, 5, 40), sample_noise(3, 5, 40, shift=1)
    positions_and_weights = torch.arange(5).expand(3, -1), torch.full((3, 5), 0.2)
    expected = F.kl_div(student_logits.log_softmax(-1), teacher_logits.softmax(-1), reduction="none").sum(-1).mean(1)
    torch.testing.assert_close(
        HANDLER.compute_distillation_loss(
            student_logits,
            TeacherTarget(*positions_and_weights, *HANDLER.compress_teacher_output(teacher_logits)),
        ),
        expected,
    )

    teacher_logits, student_logits = (
        4 * sample_noise(3, 5, 1000),
        4 * sample_noise(3, 5, 1000) + sample_noise(3, 5, 1000, shift=1),
    )
    expected = F.kl_div(student_logits.log_softmax(-1), teacher_logits.softmax(-1), reduction="none").sum(-1).mean(1)
    lower_bound = HANDLER.compute_distillation_loss(
        student_logits,
        TeacherTarget(*positions_and_weights, *HANDLER.compress_teacher_output(teacher_logits)),
    )
    assert (lower_bound <= expected).all() and (lower_bound > 0.95 * expected).all()


@pytest.mark.parametrize("vocabulary_size", [2**15, 2**15 + 1])
def test_compression_preserves_last_vocabulary_index(vocabulary_size):
    assert (
        HANDLER.compress_teacher_output(torch.arange(float(vocabulary_size)).view(1, 1, -1))[1].max().item()
        == vocabulary_size - 1
    )
