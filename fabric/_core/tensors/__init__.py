"""Helpers for tensors and nested data, and the one file of torch's private names."""
