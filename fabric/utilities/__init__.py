"""Small helpers for a training script."""
