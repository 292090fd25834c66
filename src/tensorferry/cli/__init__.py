"""The `tensorferry` command. Subcommands import their dependencies lazily, to keep start-up fast."""

import atexit
import gc
import importlib
import io
import os
import signal
import sys

import click

from tensorferry import __version__
from tensorferry.errors import Error, NotFound, Timeout, Unauthenticated, Unavailable
from tensorferry.values.text import escape_unprintable

_EXIT_CODES: dict[type[Exception], int] = {NotFound: 3, Unavailable: 4, Timeout: 4, Unauthenticated: 5}
# 128 + SIGINT, as a shell reports it.
_INTERRUPTED_EXIT_CODE = 130
_MODULE_BY_COMMAND = {
    **dict.fromkeys(("put", "get", "inspect"), "transfer"),
    **dict.fromkeys(("ls", "rm", "stats"), "store"),
    **dict.fromkeys(("demo", "bench"), "benchmark"),
    "serve": "serve",
}
# Their commands make a few requests and exit, so imports take most of their time.
_SHORT_LIVED_MODULES = ("transfer", "store")


class _LazyGroup(click.Group):
    """Imports a command's module when the command is needed."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_MODULE_BY_COMMAND)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULE_BY_COMMAND:
            return None
        command: click.Command = getattr(
            importlib.import_module(f"{__name__}.{_MODULE_BY_COMMAND[cmd_name]}"), cmd_name
        )
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in _MODULE_BY_COMMAND:
            # click suggests a similar name from `commands`.
            self.commands = {name: click.Command(name) for name in _MODULE_BY_COMMAND}
        return super().resolve_command(ctx, args)


@click.group(
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120, "show_default": True},
    epilog="Exit codes: 1 failure, 2 wrong usage, 3 no such name, 4 no connection, 5 token refused, 130 interrupted.",
)
@click.version_option(__version__, message="tensorferry %(version)s")
def commands() -> None:
    """Move tensors between processes and machines, with no needless copy and no changed bit."""


def main() -> None:
    """Run the command line, and exit. A failure is one line on standard error."""
    exit_code = 1
    if len(sys.argv) > 1 and _MODULE_BY_COMMAND.get(sys.argv[1]) in _SHORT_LIVED_MODULES:
        # Imports create no garbage, and these commands do no linear algebra for which OpenBLAS should start threads.
        gc.disable()
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        # This runs after the command's exit hooks, and skips 15 ms of module teardown. `click.echo` flushes output.
        atexit.register(lambda: os._exit(exit_code))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Raise KeyboardInterrupt on SIGTERM too, so that unwinding removes temporary files.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(exit_code := _run_command())


def _run_command() -> int:
    try:
        return commands.main(prog_name="tensorferry", standalone_mode=False) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "tensorferry"
        message, exit_code = f"{error.format_message()} (see `{command} --help`)", error.exit_code
    except click.Abort:
        message, exit_code = "interrupted", _INTERRUPTED_EXIT_CODE
    except (Error, OSError, MemoryError) as error:
        message, exit_code = str(error) or type(error).__name__, _EXIT_CODES.get(type(error), 1)
    click.echo(f"tensorferry: {escape_unprintable(message)}", err=True)
    return exit_code
