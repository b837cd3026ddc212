"""`fabric inspect` and `fabric consolidate`."""

import click


@click.command()
def inspect() -> None:
    """Show what a checkpoint holds."""


@click.command()
def consolidate() -> None:
    """Join a sharded checkpoint into one file."""
