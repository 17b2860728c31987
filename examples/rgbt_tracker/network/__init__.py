"""The network, its checkpoints and its fast form for inference."""
