"""Set-up loaders: one global order, sharded among the ranks, with a position that can be saved.

Start at `loader.py`. `passes.py` decides where each iterator begins, and a `Source` (`indexed/` or `streams/`) reads
the batches from there. Workers, streams, custom samplers and `set_epoch` are imported only for a loader that has them.
"""
