"""The modules inside an adapted layer: parameters and forward passes only."""
