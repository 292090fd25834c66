"""Options that several commands share."""

import contextlib
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import tensorferry as ferry
from tensorferry.store import tokens

type Connect = Callable[[], ferry.Client]

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)

json_option = click.option("--json", "as_json", is_flag=True, help="Print one line of JSON, for scripts.")


def env_option[Command: Callable[..., Any]](flag: str, **attributes: Any) -> Callable[[Command], Command]:
    """An option that defaults to the matching `TENSORFERRY_*` environment variable."""
    variable = "TENSORFERRY_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, envvar=variable, show_envvar=True, **attributes)


def parse_seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (number := float(text)) < math.inf:
            return number
    raise click.BadParameter(f"{text!r} is not a number of seconds")


def parse_size(text: str) -> int:
    from tensorferry.operations import settings

    try:
        return settings.parse_size(text)
    except ferry.InvalidArgument as error:
        raise click.BadParameter(str(error)) from None


def read_token(path: Path | None) -> str | None:
    return None if path is None else tokens.read_token(path)


def connection_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the connection options, and pass `command` a `connect` function that applies them."""

    @env_option("--address", metavar="HOST:PORT", default="127.0.0.1:7311", help="The server.")
    @env_option(
        "--token-file", type=EXISTING_FILE, help="Holds the token. Else TENSORFERRY_TOKEN, or a local server's own."
    )
    @env_option("--transport", type=click.Choice(["auto", "shm", "tcp"]), default="auto", help="The transport.")
    @env_option("--tls", is_flag=True, help="Use TLS, and verify the server. Each --tls-* option implies it.")
    @env_option("--tls-ca", type=EXISTING_FILE, help="CA certificates that replace the system's.")
    @env_option("--tls-cert", type=EXISTING_FILE, help="This client's certificate, for mutual TLS.")
    @env_option("--tls-key", type=EXISTING_FILE, help="That certificate's private key.")
    @env_option("--tls-server-name", metavar="NAME", help="The name to verify, if not the address's host.")
    @functools.wraps(command)
    def run_command(address: str, token_file: Path | None, transport: Any, tls: bool, **options: Any) -> None:
        attributes = {field: options.pop(f"tls_{field}") for field in ("ca", "cert", "key", "server_name")}

        def connect() -> ferry.Client:
            return ferry.connect(
                address,
                token=read_token(token_file),
                transport=transport,
                label=click.get_current_context().command_path,
                tls=ferry.TLS(**attributes) if tls or any(attributes.values()) else None,
            )

        command(connect=connect, **options)

    return run_command
