"""GOLA at its default settings, through the public API. It adds no loss term to the training loop."""

import copy
import functools
from typing import Any, ClassVar

from peft import get_peft_model

import gola_peft

from ..samples import Samples
from ..source_lora import draw_calibration_samples
from ..tasks import Task
from .method import LoraMethod, SearchAxis, build_learning_rate_axis


class PaperGolaMethod(LoraMethod):
    label, is_baseline = "The paper's GOLA", False

    def prepare_first_model(self, calibration_samples: Samples) -> Any:
        return get_peft_model(
            self.task.load_base_model(), gola_peft.from_lora(self.task.source_lora_directory, seed=self.seed)
        )


class CalibratedGolaMethod(LoraMethod):
    label = "Calibrated GOLA"
    old_data = "inputs"
    is_baseline = False
    gola_options: ClassVar[dict[str, Any]] = {}

    @classmethod
    def get_search_axes(cls, task_class: type[Task]) -> dict[str, SearchAxis]:
        return {"rate": build_learning_rate_axis(task_class.gola_learning_rate or task_class.learning_rate)}

    def prepare_first_model(self, calibration_samples: Samples) -> Any:
        return copy.deepcopy(_build_calibrated_model(type(self), self.task, self.seed))

    def prepare_next_model(self, model: Any, calibration_samples: Samples, domain: str) -> Any:
        calibration_arguments = self.task.build_calibration_arguments(calibration_samples)
        gola_peft.repartition(model, calibration_arguments.pop("calibration"), **calibration_arguments)
        return model

    def measure_drift(self, model: Any) -> float:
        return gola_peft.drift(model)


@functools.lru_cache(1)
def _build_calibrated_model(method_class: type[CalibratedGolaMethod], task: Task, seed: int) -> Any:
    """Calibrate the source LoRA. Cached, since the result does not depend on the learning rate being searched."""
    calibration_arguments = task.build_calibration_arguments(
        None if method_class.old_data == "none" else draw_calibration_samples(task, task.domains[0], seed)
    )
    return get_peft_model(
        task.load_base_model(),
        gola_peft.from_lora(
            task.source_lora_directory, seed=seed, **calibration_arguments, **method_class.gola_options
        ),
    )


class SelfCalibratedGolaMethod(CalibratedGolaMethod):
    label = "Self-calibrated GOLA"
    old_data = "none"
    generative_tasks_only = True


class NoReplayGolaMethod(CalibratedGolaMethod):
    label = "Calibrated GOLA without rehearsal"
    gola_options: ClassVar = {"rehearsal_weight": 0}
