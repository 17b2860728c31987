"""The `gola-peft` commands."""
