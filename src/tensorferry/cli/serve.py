"""`serve`."""

import logging
from pathlib import Path
from typing import Any

import click

import tensorferry as ferry
from tensorferry.cli import output
from tensorferry.cli.options import EXISTING_FILE, env_option, json_option, parse_seconds, parse_size, read_token
from tensorferry.operations import settings
from tensorferry.values.text import escape_unprintable


class _SingleLineFormatter(logging.Formatter):
    """Escapes control characters, to prevent log injection by a peer."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return escape_unprintable(super().formatMessage(record))


@click.command()
@env_option("--listen", metavar="HOST:PORT", default="127.0.0.1:7311", help="Where to listen. Port 0 picks a free one.")
@env_option(
    "--token-file",
    type=EXISTING_FILE,
    help="Holds the token. Else TENSORFERRY_TOKEN, or a generated one for local clients.",
)
@env_option("--read-token-file", type=EXISTING_FILE, help="Holds a second token, which can only read named values.")
@env_option("--tls-cert", type=EXISTING_FILE, help="The server's certificate chain, in PEM.")
@env_option("--tls-key", type=EXISTING_FILE, help="Its private key, unencrypted.")
@env_option("--tls-ca", type=EXISTING_FILE, help="Require client certificates signed by these CAs.")
@env_option("--plaintext", is_flag=True, help="Allow listening beyond loopback without TLS.")
@env_option("--memory-limit", type=parse_size, metavar="SIZE", help="Such as 8G. Else half of the memory.")
@env_option(
    "--data-directory",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where names and queues outlive the server. Else, on a fixed port, $XDG_STATE_HOME/tensorferry/PORT.",
)
@env_option("--in-memory", is_flag=True, help="Use no data directory.")
@env_option("--functions", metavar="MODULE:TABLE", help="A dict of the functions that clients may call.")
@env_option("--metrics", metavar="[HOST:]PORT", help="Serve Prometheus metrics, on loopback unless HOST is given.")
@env_option("--lease", type=parse_seconds, default=30.0, help="How long a client's handles outlive its connection.")
@env_option(
    "--ticket-lifetime", type=parse_seconds, default=3600.0, help="How long a pickled handle waits to be adopted."
)
@env_option("--grace", type=parse_seconds, default=10.0, help="How long transfers may continue after SIGTERM.")
@env_option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
    help="The minimum level that is logged to standard error.",
)
@json_option
def serve(
    token_file: Path | None,
    read_token_file: Path | None,
    data_directory: Path | None,
    in_memory: bool,
    tls_cert: Path | None,
    tls_key: Path | None,
    tls_ca: Path | None,
    functions: str | None,
    log_level: str,
    as_json: bool,
    **options: Any,
) -> None:
    """Run a server until SIGTERM or Ctrl-C.

    It prints its address on standard output once clients can connect.
    """
    from tensorferry.operations import daemon

    if not tls_cert and (tls_key or tls_ca):
        raise click.UsageError("--tls-key and --tls-ca need --tls-cert")
    if in_memory and data_directory:
        raise click.UsageError("--in-memory and --data-directory exclude each other")
    if not (in_memory or data_directory):
        data_directory = settings.get_default_data_directory(options["listen"])
    handler = logging.StreamHandler()
    handler.setFormatter(_SingleLineFormatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logging.basicConfig(handlers=[handler])
    # Not the root logger: at the debug level, hpack logs every header, and with them the token.
    logging.getLogger("tensorferry").setLevel(log_level.upper())
    daemon.serve(
        lambda address, metrics: output.print_result(as_json, {"address": address, "metrics": metrics}, [address]),
        token=read_token(token_file),
        read_token=read_token(read_token_file),
        data_directory=data_directory,
        tls=ferry.TLS(tls_cert, tls_key, tls_ca) if tls_cert else None,
        functions=settings.import_functions(functions) if functions else None,
        **options,
    )
