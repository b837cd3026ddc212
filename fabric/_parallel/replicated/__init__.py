"""Reducing the gradients of a model that every rank holds whole, while backward still runs."""
