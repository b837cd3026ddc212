"""The `fabric` command. Each subcommand imports torch only if it needs it."""

from typing import Any

import click
from typing_extensions import override

from fabric._cli.checkpoints import consolidate, inspect
from fabric._cli.doctor import doctor
from fabric._cli.estimate import estimate
from fabric._cli.run import run
from fabric._version import __version__
from fabric.errors import FabricError


class _Commands(click.Group):
    """Shows fabric's own errors as one message, without a traceback."""

    @override
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except FabricError as error:
            raise click.ClickException(str(error)) from None


@click.group(
    cls=_Commands,
    commands=[run, estimate, inspect, consolidate, doctor],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="fabric")
def main() -> None:
    """Run your own PyTorch loop on CPU, CUDA or TPU, in one process or many."""
