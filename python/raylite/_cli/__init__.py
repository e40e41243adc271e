"""The `raylite` command."""

from __future__ import annotations

import sys
from importlib import import_module

from raylite._base.commands import Parser
from raylite._base.commands import run as run_command
from raylite._cli import run
from raylite._cli.common import add_log_flags
from raylite.exceptions import RayError

# The subcommands' modules, in the order of the help. `raylite run` imports none of them.
_MODULES = """
    start stop drain job serve slurm
    status dashboard stack logs listing get summary memory timeline doctor debug
"""


def main(arguments: list[str] | None = None) -> int:
    """Run a command, and return its exit code."""
    from raylite import __version__

    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments[:1] == ["run"]:
        return run.main(arguments[1:])
    from raylite._cli import launcher

    if arguments and arguments[0] in launcher.NAMES:
        return launcher.main(arguments[0], arguments[1:])
    parser = Parser(prog="raylite", description="Start, inspect and stop the nodes of a cluster.")
    parser.add_argument("--version", action="version", version=f"raylite {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("run", help=run.SUMMARY)
    for name in _MODULES.split():
        module = import_module(f"{__name__}.{name}")
        about = module.__doc__ or ""
        command = commands.add_parser(
            getattr(module, "NAME", name),
            aliases=getattr(module, "ALIASES", ()),
            help=about.partition("\n")[0],
            description=about,
        )
        module.add_arguments(command)
        add_log_flags(command)
        command.set_defaults(command=module.run, parser=command)
    for name, about in launcher.SUMMARIES.items():
        commands.add_parser(name, help=about)
    options = vars(parser.parse_args(arguments))
    return run_command(options.pop("parser"), options.pop("command"), options, RayError)
