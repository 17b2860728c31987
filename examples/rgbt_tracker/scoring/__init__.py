"""The benchmarks' metrics and plots."""
