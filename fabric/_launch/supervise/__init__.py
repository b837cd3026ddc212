"""Watching running ranks, passing signals on to them, and reporting the first failure."""
