"""`preflight` without a command: its help, its version, and shell completion."""

import importlib
from collections.abc import Sequence
from typing import Annotated

import typer

from preflight.cli import COMMANDS
from preflight.cli.parser import build, run
from preflight.version import VERSION

app = typer.Typer(rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]})
for name in COMMANDS:
    app.registered_commands += build(importlib.import_module(f"preflight.cli.{name}").app).registered_commands


@app.callback(invoke_without_command=True)
def overview(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    """Says whether a multi-GPU finetuning job can start on this machine, and how to fix it if not.

    \b
    Examples:
      preflight check
      preflight run -- torchrun --nproc_per_node=8 train.py --bf16
      preflight fit --model 7B --gpus 8xH100 --strategy fsdp
      preflight explain slurm-1234.out
    """
    if version:
        typer.echo(f"preflight {VERSION}")
    elif context.invoked_subcommand is None:
        typer.echo(context.get_help())


def main(arguments: Sequence[str]) -> int:
    return run(app, arguments, "preflight")
