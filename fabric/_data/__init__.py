"""Set-up loaders: one global order, sharded among the ranks, with a position that can be saved.

Start at `FabricLoader._iterate` in `loader.py`, which is one pass. `passes.py` decides where it begins, a `Source`
(`indexed/` or `streams/`) reads its batches, and `uneven_steps.py` weights a last batch that does not divide.
"""
