"""Tensors without memory: how an operator runs on them, and what they would take on a GPU."""
