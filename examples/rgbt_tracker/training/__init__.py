"""Samples, losses and the training loop."""
