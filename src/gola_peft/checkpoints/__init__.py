"""Adapters as files and tensors, without a base model."""
