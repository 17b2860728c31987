"""Examples in; new ranks, projectors and a replay buffer out. Nothing here changes the model."""
