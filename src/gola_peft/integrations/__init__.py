"""Every process-wide change that gola_peft makes to another library. `patches.py` lists them."""

from .patches import PATCHES, install_patches, uninstall_patches

__all__ = ["PATCHES", "install_patches", "uninstall_patches"]
