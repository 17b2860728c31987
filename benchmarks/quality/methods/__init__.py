"""The methods of continuing a LoRA, in order of priority."""

from .distillation import DistillationMethod, SampledDistillationMethod
from .gola import CalibratedGolaMethod, NoReplayGolaMethod, PaperGolaMethod, SelfCalibratedGolaMethod
from .method import LoraMethod, ReplayMethod
from .published import InfLoraMethod, OLoraMethod

METHODS: dict[str, type[LoraMethod]] = {
    "distillation": DistillationMethod,
    "calibrated": CalibratedGolaMethod,
    "lora": LoraMethod,
    "sampled": SampledDistillationMethod,
    "self": SelfCalibratedGolaMethod,
    "inflora": InfLoraMethod,
    "olora": OLoraMethod,
    "replay": ReplayMethod,
    "unrehearsed": NoReplayGolaMethod,
    "gola": PaperGolaMethod,
}
