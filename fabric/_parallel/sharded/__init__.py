"""Models whose parameters are DTensors: running FSDP's units, reducing and stepping shards, and making them whole.

grad_sync.py               what the gradient engine calls around a forward and a backward pass: start reading here
fsdp_units.py              all of a model's FSDP units, through one forward and one backward pass
fsdp_hooks.py              one unit, and the hooks that go around FSDP's own
fsdp_traffic.py            its collectives over shared memory, on the CPU
heap.py                    keeping a CPU rank's resident memory small meanwhile
part_calls.py              a submodule that the loop calls by itself
optional_towers.py         a vision or audio encoder that only some ranks run
fp32_layers.py             layers that cannot run on weights that were gathered in 16 bits
unsharded_accumulation.py  the option `accumulate_unsharded`
optimizer_step.py          stepping the shards
local_shards.py            doing that on plain tensors, for an element-wise optimizer
full_parameters.py         `Fabric.full_parameters`
gathering.py               its all-gather over shared memory
refusals.py                uses of a shard that would be silently wrong, and the gradient hooks of a shard
row_writes.py              a write to some rows of a shard, which would be lost
partial_values.py          `.item()` of a shard's sum or norm, which would be one rank's part
resize_guard.py            transformers' `resize_token_embeddings`
mixed_lists.py             `torch._foreach_*` on shards and plain tensors together, as in an EMA
state_dicts.py             `load_state_dict`, `torch.save` and `to`
save_pretrained_guard.py   a model's own `save_pretrained`
recomputation.py           activation checkpointing, and the key-value cache of a transformers model
wrap_policy.py             which blocks become units, at set-up
shard_dimension.py         along which dimension a parameter is divided
"""
