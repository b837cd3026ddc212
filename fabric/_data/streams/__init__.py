"""Iterable data sets: splitting them, comparing them between ranks, and resuming them."""
