"""One typed message for each operation and each kind of reply.

Others are in `queue_messages` and `shard_messages`. A message is encoded as a MessagePack array: its tag, then its
fields in order. Decoding checks the annotations. Any change to a tag or a field needs a new `framing.PROTOCOL_VERSION`.
"""

from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct

from tensorferry.store.protocol.constants import MAX_BATCH
from tensorferry.store.protocol.errors import ErrorInfo
from tensorferry.validation import INT64_MAX, INT64_MIN, MAX_NAME_BYTES

Size = Annotated[int, Meta(ge=0, le=INT64_MAX)]
Version = Annotated[int, Meta(ge=INT64_MIN, le=INT64_MAX)]
Name = Annotated[str, Meta(max_length=MAX_NAME_BYTES)]
# Seconds for which the server may keep a request waiting. None means no limit.
WaitTimeout = Annotated[float, Meta(ge=0)] | None
# The size of each queue item, if some values are several items joined. Otherwise empty.
ItemSizes = Annotated[list[Size], Meta(max_length=MAX_BATCH)]
# Each is a value's bytes, or the ID of the upload or reservation that holds them.
RequestValues = Annotated[list[bytes | int], Meta(max_length=MAX_BATCH)]


class Message(Struct, array_like=True, gc=False):
    pass


class Part(Message, tag=1):
    """The frame's payload is the bytes at `offset` of a large value. Parts precede the message that uses the value."""

    transfer_id: int
    size: Size
    header_size: Size
    offset: Size
    padding: bytes


class Hello(Message, tag=2):
    """Resumes the context `resume_id` if the server has it, and otherwise creates `context_id`."""

    id: ClassVar[int] = 0

    token: bytes
    label: Name
    context_id: int
    resume_id: int


class Request(Message):
    """`id` is an op ID times `MAX_OUTPUTS`, and is never reused. A request that is sent again is applied once."""

    # Whether sending it again in a new context of the same server could repeat its effect.
    has_side_effects: ClassVar[bool] = False
    # Whether the client must release `id` once it has the reply. Otherwise a handle does, or no reply is cached.
    caches_reply: ClassVar[bool] = False

    id: int


class Goodbye(Request, tag=3):
    """Ends the context. The server closes the connection."""


class Ping(Request, tag=4):
    pass


class Release(Request, tag=5):
    """One-way."""

    # Handles, pinned blocks and cached replies.
    released: list[int]
    # Requests whose caller has stopped waiting. The queue items that they took go back.
    cancelled: list[int]


class ValueRequest(Request):
    values: RequestValues


class Put(ValueRequest, tag=6):
    """Stores one value under the handle `id`. One-way unless `needs_reply`; a failure is stored in the handle."""

    needs_reply: bool = False


class Call(ValueRequest, tag=7):
    """Runs a function. Its outputs are the handles `id`, `id + 1`, ... One-way unless `needs_reply`."""

    has_side_effects = True

    name: Name
    # A handle for each argument, or 0 for the next of `values`. `keywords` names the last ones.
    arguments: Annotated[list[int], Meta(max_length=MAX_BATCH)]
    keywords: Annotated[list[str], Meta(max_length=MAX_BATCH)]
    output_count: Size
    needs_reply: bool = False


class Publish(ValueRequest, tag=8):
    """Stores one value under the handle `id` and under `name`."""

    has_side_effects = True

    name: Name
    version: Version | None


class Get(Request, tag=9):
    # A handle or a name.
    source: int | Name
    # End the first part at the value's header, so that the client can check it before any payload arrives.
    split_header: bool = False
    timeout: WaitTimeout = None


class Wait(Request, tag=10):
    """Replies once `handle` has a value or an error."""

    handle: int
    timeout: WaitTimeout = None


class Inspect(Request, tag=11):
    """As `Wait`, and replies with a `ValueInfo`."""

    handle: int
    timeout: WaitTimeout = None


class Lookup(Request, tag=12):
    """Makes `id` a handle to `name`. It waits for a version above `newer_than`, or one of another `generation`."""

    name: Name
    newer_than: Version | None = None
    generation: int = 0
    timeout: WaitTimeout = None
    # In place of `newer_than`: exactly this version.
    version: Version | None = None


class Delete(Request, tag=13):
    has_side_effects = caches_reply = True

    name: Name


class ListNames(Request, tag=14):
    pass


class GetStats(Request, tag=15):
    pass


class Flush(Request, tag=16):
    """Replies once the context's calls have run, with the first error that has not been reported."""

    caches_reply = True

    timeout: WaitTimeout = None


class Reserve(Request, tag=17):
    """Pins a new block of shared memory under `id`, for the client to write a value into."""

    size: Size
    header_size: Size
    # The block may not be needed, so a server that is over half full refuses it.
    is_preallocation: bool


class TicketTerms(Struct, array_like=True, gc=False, frozen=True):
    """How long a ticket lasts. By default, until its first adoption or for the server's `ticket_lifetime`."""

    # While the context `owner_id` lives, the ticket does not expire.
    owner_id: int = 0
    # How long it lasts with no owner. A reusable ticket's time starts again at each adoption.
    grace_seconds: Annotated[float, Meta(ge=0)] = 0.0
    # Adoption does not consume it.
    is_reusable: bool = False
    # Until its first adoption, `ticket_lifetime` applies in place of `grace_seconds`.
    awaits_reader: bool = True


TicketBytes = Annotated[bytes, Meta(max_length=64)]


class IssueTicket(Request, tag=18):
    """A new ticket for the value of `handle`, or of `ticket` if that is given."""

    caches_reply = True

    handle: int
    ticket: TicketBytes = b""
    terms: TicketTerms = TicketTerms()


class UpdateTickets(Request, tag=49):
    """One-way."""

    # This context becomes their owner.
    taken: list[TicketBytes]
    dropped: list[TicketBytes]


class Adopt(Request, tag=19):
    """Makes `id` a handle to the value of a ticket or an object ID, or else of `handle` in `context_id`."""

    ticket: TicketBytes
    context_id: int = 0
    handle: int = 0
    timeout: WaitTimeout = None


class Reply(Message, kw_only=True):
    """The session sets these two fields, which are encoded after a subclass's own."""

    # The request's ID, or 0 if the server sent it unasked.
    id: int = 0
    # How many one-way requests of the context have been applied.
    applied_count: int = 0


class Welcome(Reply, tag=64):
    # Random for each run of a server.
    server_id: int
    resumed: bool
    lease: Annotated[float, Meta(gt=0, lt=2**47)]
    # The abstract Unix socket for clients of the same host and user. On that socket, the descriptor of the context's
    # mapping guard comes with this message.
    local_socket: str
    # The `QueueSpec.epoch` of this run.
    epoch: Size = 0


class Ack(Reply, tag=65):
    pass


class Failure(Reply, tag=66):
    """With `id` 0, the server is closing the connection."""

    error: ErrorInfo
    # How many items of a `QueuePut` were added first.
    accepted_count: Size = 0


class StreamedValue(Struct, array_like=True, gc=False, tag=0):
    """A value that was sent as parts."""

    transfer_id: int


class SharedBlock(Struct, array_like=True, gc=False, tag=1):
    """A value in shared memory, pinned until the client releases `pin_id`."""

    pin_id: int
    slab_id: int
    offset: Size
    size: Size
    header_size: Size


ReplyValue = bytes | StreamedValue | SharedBlock


class Values(Reply, tag=67):
    """The transfer or pin ID of the value at `index` is `id + 1 + index`."""

    values: list[ReplyValue]
    item_sizes: ItemSizes = []
    version: int | None = None
    generation: int = 0


class NameVersion(Reply, tag=68):
    version: int
    # Changes whenever the name is created again, as after a delete or a restart.
    generation: int


class ValueInfo(Reply, tag=69):
    # Identifies the value on its server for as long as anything holds it. It holds nothing itself.
    object_id: bytes
    size: Size
    header_size: Size
    # If so, the sizes are those of its manifest.
    is_sharded: bool = False


class NameList(Reply, tag=70):
    names: list[str]


class Stats(Reply, tag=71):
    stats: dict[str, Any]


class Reserved(Reply, tag=72):
    block: SharedBlock
    unpopulated: bool


class Ticket(Reply, tag=73):
    ticket: bytes


class SlabOpened(Reply, tag=76):
    """The slab's descriptor came with this message or before it."""

    slab_id: int


class SlabClosed(Reply, tag=77):
    slab_id: int


def list_message_types(base: type[Message]) -> list[type[Message]]:
    """The subclasses of `base` that have a tag."""
    tagged = [] if base.__struct_config__.tag is None else [base]
    return tagged + [found for subclass in base.__subclasses__() for found in list_message_types(subclass)]
