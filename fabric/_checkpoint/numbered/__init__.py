"""Folders of checkpoints that are named by step: `Fabric.checkpoint` and `Fabric.resume`."""
