"""Entry points for fine-tuning tools. Each tool's module imports that tool, so none of them is imported here."""

from .calibration_files import read_calibration
from .loading import continue_adapter

__all__ = ["continue_adapter", "read_calibration"]
