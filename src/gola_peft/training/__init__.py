"""What GOLA adds to an optimizer step. `pipeline.py` states the order."""
