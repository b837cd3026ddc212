"""Tensor parallelism from a plan."""
