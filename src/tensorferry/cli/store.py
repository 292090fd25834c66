"""`ls`, `rm` and `stats`."""

from collections.abc import Iterator
from typing import Any, Literal

import click

import tensorferry as ferry
from tensorferry.cli.options import Connect, connection_options, json_option
from tensorferry.cli.output import format_count, format_duration, format_size, format_table, print_result
from tensorferry.operations import count_held_bytes

# The key of `stats()` for each kind of entry.
_KINDS = {"value": "names", "queue": "queues"}
_MAX_LISTED_RANKS = 8


@click.command()
@connection_options
@json_option
def ls(connect: Connect, as_json: bool) -> None:
    """List the named values and the queues."""
    with connect() as client:
        stats = client.stats()
    entries = [{"name": name, "kind": kind, **stats[key][name]} for kind, key in _KINDS.items() for name in stats[key]]
    rows = ((item["name"], item["kind"], format_size(count_held_bytes(item)), _format_state(item)) for item in entries)
    print_result(as_json, entries, format_table("<<><", rows))


def _format_state(entry: dict[str, Any]) -> str:
    if "version" in entry:
        states = [] if entry["version"] is None else [f"version {entry['version']}" + ", lost" * ("lost" in entry)]
        return "; ".join([*states, *map(_format_incomplete_version, entry.get("incomplete", ()))])
    details = [format_count(entry["items"], "item") + (f" of {entry['maxsize']:,}" if entry["maxsize"] else "")]
    details += [f"{entry[key]:,} {key}" for key in ("unacknowledged", "redelivered", "failed") if entry[key]]
    for role in ("producer", "consumer"):
        if waiting := entry[f"{role}s_waiting"]:
            details.append(f"{format_count(waiting, role)} waiting")
    return ", ".join([*details, "closed"] if entry["closed"] else details)


def _format_incomplete_version(item: dict[str, Any]) -> str:
    if not (ranks := item["missing_ranks"]):
        return f"version {item['version']} waits for a writer to reconnect"
    rank_list = ", ".join(map(str, ranks[:_MAX_LISTED_RANKS])) + (", ..." if len(ranks) > _MAX_LISTED_RANKS else "")
    return f"version {item['version']} lacks ranks {rank_list}"


@click.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@click.option("--only", type=click.Choice(["value", "queue"]), help="Needed where a value and a queue share a name.")
@connection_options
@json_option
def rm(connect: Connect, names: tuple[str, ...], only: Literal["value", "queue"] | None, as_json: bool) -> None:
    """Remove named values, or queues with their items."""
    with connect() as client:
        stats, removed = client.stats(), []
        # Resolve every name first, so that nothing is deleted if one is unknown or ambiguous.
        for name in dict.fromkeys(names):
            kinds = [kind for kind, key in _KINDS.items() if name in stats[key] and only in (None, kind)]
            if not kinds:
                raise ferry.NotFound(f"there is no {only or 'value or queue'} named {name!r}")
            if len(kinds) > 1:
                raise ferry.InvalidArgument(f"{name!r} names both a value and a queue: add --only value|queue")
            removed.append({"name": name, "kind": kinds[0]})
        for entry in removed:
            if entry["kind"] == "queue":
                client.queue(entry["name"]).delete()
            else:
                client.delete(entry["name"])
    print_result(as_json, removed, (f"removed the {entry['kind']} {entry['name']}" for entry in removed))


@click.command()
@connection_options
@json_option
def stats(connect: Connect, as_json: bool) -> None:
    """Show who holds the server's memory."""
    with connect() as client:
        result = client.stats()
    print_result(as_json, result, _format_stats(result))


def _format_stats(result: dict[str, Any]) -> Iterator[str]:
    traffic = f"{format_size(result['bytes_received'])} received, {format_size(result['bytes_sent'])} sent"
    yield f"up {format_duration(result['uptime'])}: {format_count(result['requests'], 'request')}, {traffic}"
    states = ", ".join(f"{format_size(result[state])} {state}" for state in ("used", "pooled", "retired"))
    yield f"memory: {states}; the limit is {format_size(result['limit'])}"
    if directory := result["data_directory"]:
        yield f"data directory: {directory['path']}, {format_count(directory['unsaved_names'], 'name')} not yet saved"
        if directory["error"]:
            yield f"error: {directory['error']}"
    yield ""
    holders = [
        ("client", client["label"], client["bytes"], _format_client_state(client)) for client in result["clients"]
    ]
    for kind in ("name", "queue"):
        for name, entry in result[f"{kind}s"].items():
            holders.append((kind, name, count_held_bytes(entry), _format_state(entry)))
    holders.append(("tickets", "", result["tickets"]["bytes"], f"{result['tickets']['count']:,} unclaimed"))
    if result["orphaned"]:
        holders.append(("orphans", "", result["orphaned"], "still mapped by clients that have left"))
    holders.sort(key=lambda holder: -holder[2])
    rows = ((kind, name, format_size(held_bytes), state) for kind, name, held_bytes, state in holders)
    yield from format_table("<<><", [("HOLDER", "NAME", "SIZE", "STATE"), *rows])


def _format_client_state(client: dict[str, Any]) -> str:
    counts = f"{format_count(client['handles'], 'handle')}, {format_count(client['views'], 'view')}"
    state = f"age {format_duration(client['age'])}, {counts}"
    return state if client["connected"] else f"{state}, disconnected"
