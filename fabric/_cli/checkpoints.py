"""`fabric inspect` and `fabric consolidate`. They import torch only once they run."""

import click

_weights_only = click.option(
    "--weights-only/--no-weights-only",
    default=True,
    help="Leave pickled objects unread, since they can run code. On by default.",
)


@click.command()
@click.argument("checkpoint")
@click.option("--verify/--no-verify", default=True, help="Check the checksums, which reads every byte. On by default.")
@_weights_only
def inspect(checkpoint: str, verify: bool, weights_only: bool) -> None:
    """Show what a checkpoint holds, and whether it is undamaged.

    CHECKPOINT is a file, a sharded folder, or a folder of numbered checkpoints, as a path or a URL. No tensor is
    loaded. The exit status is 1 if it is damaged.
    """
    from fabric._cli.inspecting import describe
    from fabric._storage.paths import StoragePath

    for line in describe(StoragePath.of(checkpoint), verify, weights_only):
        click.echo(line)


@click.command()
@click.argument("checkpoint")
@click.option(
    "--output",
    "--output_file",
    "-o",
    metavar="FILE",
    help="A name that ends in .safetensors gets the model's weights alone. Default: CHECKPOINT.consolidated",
)
@click.option("--key", metavar="KEY", help="Write only this entry of the state, as a bare state dict.")
@click.option("--force", is_flag=True, help="Replace the output if it exists.")
@_weights_only
def consolidate(checkpoint: str, output: str | None, key: str | None, force: bool, weights_only: bool) -> None:
    """Merge a sharded checkpoint into one torch or safetensors file.

    CHECKPOINT and FILE are paths or URLs. This runs in one process, and needs memory for all that it writes.
    """
    from fabric._cli import consolidating
    from fabric._core.process import progress_bar
    from fabric._storage.paths import StoragePath

    source = StoragePath.of(checkpoint)
    target = source.parent / f"{source.name}.consolidated" if output is None else StoragePath.of(output)

    with progress_bar.showing():
        consolidating.consolidate(source, target, key, force, weights_only)
    click.echo(f"Wrote {target}")
