"""Expert parallelism: each rank holds its own experts, and tokens go to them by all-to-all.

find.py         which modules hold experts, and whether they can be split
split.py        their parameters, and the forward that takes the place of theirs: start reading here
exchange.py     moving rows among ranks, and their gradients back
known_sizes.py  sparing transformers' experts their own waits for a GPU
lora.py         peft's adapters on experts
"""
