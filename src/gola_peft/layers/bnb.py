"""PEFT's bitsandbytes layers with the fused function. This imports bitsandbytes, so it is imported on demand."""

from peft.tuners.lora import bnb

from .linear import FusedLoraMixin


class Linear4bit(FusedLoraMixin, bnb.Linear4bit):
    is_quantized = True


class Linear8bitLt(FusedLoraMixin, bnb.Linear8bitLt):
    is_quantized = True


FUSED_CLASSES = {bnb.Linear4bit: Linear4bit, bnb.Linear8bitLt: Linear8bitLt}
