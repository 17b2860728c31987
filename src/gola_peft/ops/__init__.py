"""Mathematics on tensors, independent of modules or files."""
