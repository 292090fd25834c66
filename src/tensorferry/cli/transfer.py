"""`put`, `get` and `inspect`: the commands that read or write files."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import click
import numpy as np

import tensorferry as ferry
from tensorferry.cli.options import Connect, connection_options, json_option, parse_seconds, parse_size
from tensorferry.cli.output import format_count, format_size, format_table, print_result
from tensorferry.cli.progress import show_transfer_progress
from tensorferry.cli.spec_tree import Node, build_tree, walk_tree
from tensorferry.concurrency.deadlines import compute_deadline, iterate_backoff
from tensorferry.files import access, formats

_STANDARD_STREAM = "-"
# A smaller value is received whole, because a read of parts spends about 25 us on each tensor.
_STREAMING_THRESHOLD_BYTES = 1 << 27

_format_option = click.option(
    "--format",
    "format_name",
    type=click.Choice(list(formats.MODULES), case_sensitive=False),
    help="The file's format, if its name does not imply one. `-` needs it.",
)


def _resolve_stream(file: str, stream: Any, format_name: str | None) -> Any:
    """The binary layer of `stream` if `file` is `-`, and otherwise `file`."""
    if file != _STANDARD_STREAM:
        return file
    if format_name is None:
        raise click.UsageError("`-` needs --format")
    if stream.isatty():
        raise click.UsageError(f"{stream.name} is a terminal: redirect it to a file or a pipe")
    return stream.buffer


@click.command()
@click.argument("name")
@click.argument("file")
@click.option("--version", type=int, help="Must be above the stored one. Else the last plus one.")
@_format_option
@connection_options
@json_option
def put(connect: Connect, name: str, file: str, version: int | None, format_name: str | None, as_json: bool) -> None:
    """Store a file's tensors under a name.

    FILE is a .safetensors, .npy, .npz, .pt, .tfrecord or .pb (TensorProto) file, a Hugging Face model directory, a
    TensorFlow checkpoint, a SavedModel, or `-` for standard input.
    """
    value = access.load_file(_resolve_stream(file, sys.stdin, format_name), format=format_name)
    tree = _build_tree(value)
    with connect() as client, show_transfer_progress("sending", client, tree["bytes"]):
        version = client.put(value, name=name, version=version).version
    _print_transfer_result(as_json, "stored", name, version, file, tree)


@click.command()
@click.argument("name")
@click.argument("file")
@click.option("--newer-than", type=int, metavar="VERSION", help="Wait for a version above this one.")
@click.option(
    "--wait", type=parse_seconds, help="Wait this long for the server, and for the name or the newer version."
)
@click.option(
    "--select", "patterns", multiple=True, metavar="KEY", help="Only this dotted key or glob. It can be repeated."
)
@_format_option
@click.option("--flatten", is_flag=True, help="Join the keys of a nested value with dots, for a flat format.")
@click.option("--max-shard-size", type=parse_size, metavar="SIZE", help="Write a model directory with such shards.")
@connection_options
@json_option
def get(
    connect: Connect,
    name: str,
    file: str,
    newer_than: int | None,
    wait: float | None,
    patterns: tuple[str, ...],
    format_name: str | None,
    flatten: bool,
    max_shard_size: int | None,
    as_json: bool,
) -> None:
    """Write a stored value to a file.

    FILE is a .safetensors, .npy, .npz, .pt, .tfrecord or .pb (TensorProto) file, a model directory, or `-` for standard
    output. On failure, existing files stay as they were.
    """
    destination = _resolve_stream(file, sys.stdout, format_name)
    format_name = formats.select_output_format(destination, format_name, max_shard_size)
    client, handle = _wait_for_name(connect, name, newer_than, wait)
    is_flat = format_name in formats.FLAT
    with client:
        # Shared memory gives a view of the server's copy, so only TCP needs the size.
        size = _fetch_stored_bytes(client, name, handle) if client.transport == "tcp" else 0
        should_defer = is_flat and (size is None or size > _STREAMING_THRESHOLD_BYTES)
        with show_transfer_progress("receiving", client, None if patterns else size):
            with _match_patterns(patterns) as select:
                value, tree = _fetch_value(client, handle, select, should_defer)
            if is_flat and type(value) is np.ndarray:
                value = {name: value}
            access.save_file(destination, value, format=format_name, flatten=flatten, max_shard_size=max_shard_size)
    _print_transfer_result(as_json, "wrote", name, handle.version, file, tree, to_stderr=file == _STANDARD_STREAM)


def _wait_for_name(
    connect: Connect, name: str, newer_than: int | None, wait: float | None
) -> tuple[ferry.Client, ferry.Handle]:
    """A client, and its handle to `name`. For `wait` seconds the server may be down."""
    deadline = compute_deadline(wait or 0)
    delays = iterate_backoff(deadline, 0.01, 0.25)
    while True:
        try:
            with contextlib.ExitStack() as stack:
                client = stack.enter_context(connect())
                timeout = None if wait is None else max(deadline - time.monotonic(), 0)
                handle = client.lookup(name, newer_than=newer_than, timeout=timeout)
                stack.pop_all()
                return client, handle
        except ferry.Unavailable:
            if (delay := next(delays, None)) is None:
                raise
        time.sleep(delay)


def _fetch_stored_bytes(client: ferry.Client, name: str, handle: ferry.Handle) -> int | None:
    """The size of the value of `handle`, or None if `name` no longer has that version."""
    entry = client.stats()["names"].get(name, {})
    return entry["bytes"] if entry.get("version") == handle.version else None


def _fetch_value(client: ferry.Client, handle: ferry.Handle, select: Any, should_defer: bool) -> tuple[Any, Node]:
    """The selected part of the value, and its tree."""
    if should_defer:
        from tensorferry.cli.deferred import fetch_deferred

        if (value := fetch_deferred(client, handle, select)) is not None:
            return value, build_tree(value)
    return (value := client.get(handle, select=select)), _build_tree(value)


@contextlib.contextmanager
def _match_patterns(patterns: tuple[str, ...]) -> Iterator[Callable[[tuple[Any, ...]], bool] | None]:
    """Yield a `select=` for the dotted paths that match one of `patterns`, each of which must match in the block."""
    unmatched = dict.fromkeys(patterns)

    def is_selected(path: tuple[Any, ...]) -> bool:
        key = ".".join(map(str, path))
        matched = [item for item in patterns if f"{key}.".startswith(f"{item}.") or fnmatchcase(key, item)]
        for pattern in matched:
            unmatched.pop(pattern, None)
        return bool(matched)

    try:
        yield is_selected if patterns else None
    except ferry.NotFound:
        # `select=` raises this if no pattern matches.
        if not unmatched:
            raise
    if unmatched:
        raise ferry.NotFound(f"--select {next(iter(unmatched))!r} matches no key: `tensorferry inspect` lists them")


def _build_tree(value: Any) -> Node:
    # `spec` would decode top-level bytes.
    return build_tree(ferry.spec([value])[0])


def _print_transfer_result(
    as_json: bool, action: str, name: str, version: int | None, file: str, tree: Node, to_stderr: bool = False
) -> None:
    tensor_count, total_bytes = sum("dtype" in node for _, node in walk_tree(tree)), tree["bytes"] or 0
    result = {"name": name, "version": version, "file": file, "tensors": tensor_count, "bytes": total_bytes}
    line = f"{action} {name} version {version}: {format_count(tensor_count, 'tensor')}, {format_size(total_bytes)}"
    print_result(as_json, result, [line], to_stderr)


@click.command()
@click.argument("source", metavar="FILE|NAME")
@click.option("--stored", is_flag=True, help="Treat the argument as a stored name, never as a path.")
@_format_option
@connection_options
@json_option
def inspect(connect: Connect, source: str, stored: bool, format_name: str | None, as_json: bool) -> None:
    """Show a file's or a name's dtypes, shapes and sizes."""
    if not stored and (format_name or _is_file_argument(source)):
        try:
            tree = build_tree(access.read_spec(_resolve_stream(source, sys.stdin, format_name), format_name))
        except ferry.InvalidArgument as error:
            if os.path.isfile(source) and formats.match_name(Path(source)):
                raise
            raise type(error)(f"{error} (for a stored name, add --stored)") from error
    else:
        try:
            with connect() as client:
                tree = build_tree(client.get_spec(source))
        except (ferry.Unavailable, ferry.NotFound) as error:
            raise error if stored else error.add_context(f"there is no file {source}, and as a stored name") from None
    rows = (
        ("  " * depth + node.get("key", source), _format_node(node), _format_bytes(node))
        for depth, node in walk_tree(tree)
    )
    print_result(as_json, tree, format_table("<<>", rows))


def _is_file_argument(source: str) -> bool:
    path = Path(source)
    exists = os.path.lexists(source) or formats.is_checkpoint_prefix(path)
    return source == _STANDARD_STREAM or exists or formats.match_name(path) is not None


def _format_bytes(node: Node) -> str:
    return format_size(node["bytes"]) if node["bytes"] else ""


def _format_node(node: Node) -> str:
    if "dtype" in node:
        return repr(ferry.Spec(node["dtype"], node["shape"], node["type"]))
    if "children" in node:
        return f"{node['type']} of {sum(child['key'] != '._metadata' for child in node['children']):,}"
    return str(node["value"])
