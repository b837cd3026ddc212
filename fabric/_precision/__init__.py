"""What a `Precision` does to a model: the dtypes of its weights, and the casts around its forward."""
