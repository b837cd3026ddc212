"""Weights and optimizer state that bitsandbytes or torchao has quantized. Neither is imported unless it is in use.

Begin with `weight`, the interface that `bitsandbytes_weights`, `torchao_weights` and, for FSDP, `sharded_weight`
implement. `find` gives a model's weights in that form to `setup`, `loading` and `empty_weights`.
"""
