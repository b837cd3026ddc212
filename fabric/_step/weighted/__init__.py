"""`fabric.backward(weight=...)`: the weighted mean of the gradients of all ranks and micro-batches."""
