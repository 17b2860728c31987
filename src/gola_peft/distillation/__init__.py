"""Teacher targets for replayed samples, and the loss between a model's outputs and those targets."""
