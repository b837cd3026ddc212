"""Map-style data sets: one global order of indices, cut into the ranks' batches."""
