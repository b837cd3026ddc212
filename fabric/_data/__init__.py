"""Set-up loaders: one global order, dealt out to the ranks, with a position that can be saved."""
