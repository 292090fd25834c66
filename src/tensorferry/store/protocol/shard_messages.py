"""The messages that write sharded values and read parts of any value."""

from typing import Annotated

from msgspec import Meta

from tensorferry.memory.ranges import StridedRange
from tensorferry.store.protocol.messages import Failure, Name, Reply, Request, Size, ValueRequest, Version

# Ranges of the highest rank then still fit one request.
RANGES_PER_REQUEST = 1024


class ReadRanges(Request, tag=40):
    """Replies with one value: the ranges joined, if it is sent as parts, and otherwise all of the source.

    The source is the shard of `rank` in the sharded value `handle`. With a negative `rank` it is the value's own
    bytes, which are the manifest if it is sharded.
    """

    handle: int
    rank: int
    ranges: Annotated[list[StridedRange], Meta(min_length=1, max_length=RANGES_PER_REQUEST)]


class ClaimShard(ValueRequest, tag=41):
    """Begins one rank's write of a version, in place of any earlier one. Its value is a `ShardDescription`."""

    name: Name
    version: Version
    rank: Size
    world_size: Size
    # With these, the server tells a writer from its replacement. The ID is random, or else a hash of the job's ID.
    process_id: int
    # The seconds since the process started.
    process_age: Annotated[float, Meta(ge=0, lt=2**47)]


class CommitShard(ValueRequest, tag=42):
    """Ends the write that the request `claim_id` began, and makes `id` a handle to the version.

    Its value has the offset of each claimed piece in the value `handle`. If `location` is set, the shard is there,
    and `handle` only stands for it.
    """

    has_side_effects = True

    name: Name
    version: Version
    rank: Size
    claim_id: int
    handle: int
    location: Annotated[bytes, Meta(max_length=256)]


class ShardClaimed(Reply, tag=80):
    # The indices, among the rank's pieces, of those that it must store. Another rank stores each of the others.
    piece_indices: bytes


class ShardedFailure(Failure, tag=81):
    """The reply to a `Get` of a sharded value, which only `ReadRanges` can read."""
