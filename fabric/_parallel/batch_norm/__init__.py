"""Batch norm over the global batch, on any device.

layers.py      gives a model's layers a forward that synchronises: start reading here
normalize.py   the forward and backward passes
statistics.py  one layer's collectives
kernels.py     the passes over the activations
compiled.py    the collectives as operators, for `torch.compile`
"""

from fabric._parallel.batch_norm.layers import is_synchronised, set_up

__all__ = ["is_synchronised", "set_up"]
