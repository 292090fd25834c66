"""Queue items into requests and out of replies. Small items travel joined, and cost the server as little as one."""

from collections.abc import AsyncGenerator, Iterable, Sequence
from time import monotonic
from typing import Any

from msgspec import Struct

from tensorferry import codec
from tensorferry.frameworks import Framework
from tensorferry.memory.buffers import Bytes
from tensorferry.net.backends import IOBackend
from tensorferry.store.client.offloading import select_backend_for_value
from tensorferry.store.protocol.constants import INLINE_THRESHOLD_BYTES, MAX_BATCH, MAX_BATCH_BYTES
from tensorferry.store.protocol.items import compute_item_bounds
from tensorferry.values.casts import CastOption

# Large items wait on the server until the queue has capacity, so one request carries no more than this.
_MAX_LARGE_BYTES = 1 << 25
# The items of a slow iterator do not wait for a full batch.
_MAX_BATCH_SECONDS = 0.01


class Batch:
    """What one request carries: its values, and the size of each item in them."""

    def __init__(self) -> None:
        self.values: list[codec.EncodedValue] = []
        self.item_sizes: list[int] = []
        self._small_bytes = self._large_bytes = 0

    def has_capacity(self, size: int, item_count: int) -> bool:
        if self._small_bytes > MAX_BATCH_BYTES or len(self.item_sizes) + item_count > MAX_BATCH:
            return False
        return not self._large_bytes or self._large_bytes + size <= _MAX_LARGE_BYTES

    def add_items(self, items: codec.EncodedValue, item_count: int) -> None:
        """Add `item_count` joined items of one size."""
        item_size = items.size // item_count
        if item_size >= INLINE_THRESHOLD_BYTES:
            self._large_bytes += item_size
            self.values.append(items)
        else:
            self._small_bytes += items.size
            if self.item_sizes and self.item_sizes[-1] < INLINE_THRESHOLD_BYTES:
                self.values[-1].frames += items.frames
                self.values[-1].size += items.size
            else:
                self.values.append(items)
        self.item_sizes += [item_size] * item_count

    def remove_first_items(self, item_count: int) -> None:
        size = sum(self.item_sizes[:item_count])
        del self.item_sizes[:item_count]
        while self.values and size >= self.values[0].size:
            size -= self.values.pop(0).size
        if size:
            data = b"".join(self.values[0].frames)[size:]
            self.values[0] = codec.EncodedValue([data], len(data), 0)


def encode_batches(items: Sequence[Any], cast: CastOption) -> list[Batch]:
    batches = [Batch()]
    for encoded, item_count in codec.encode_each(items, cast, INLINE_THRESHOLD_BYTES):
        if not batches[-1].has_capacity(encoded.size, item_count):
            batches.append(Batch())
        batches[-1].add_items(encoded, item_count)
    return batches


async def iterate_batches(backend: IOBackend, items: Iterable[Any], cast: CastOption) -> AsyncGenerator[Batch]:
    """Each batch must be sent before the next is requested. If `items` raises, the items before that come first."""
    if type(items) in (list, tuple):
        assert isinstance(items, Sequence)
        for batch in await select_backend_for_value(backend, items).offload(encode_batches, items, cast):
            yield batch
        return
    # An iterator may overwrite an item to make the next, so a small one is copied and a large one is sent at once.
    batch, deadline = Batch(), monotonic() + _MAX_BATCH_SECONDS
    try:
        for item in items:
            encoded = await select_backend_for_value(backend, item).offload(codec.encode_value, item, cast)
            if is_small := encoded.size < INLINE_THRESHOLD_BYTES:
                encoded.frames = [b"".join(encoded.frames)]
            batch.add_items(encoded, 1)
            if not is_small or not batch.has_capacity(0, 1) or monotonic() > deadline:
                yield batch
                batch, deadline = Batch(), monotonic() + _MAX_BATCH_SECONDS
    except Exception:
        yield batch
        raise
    yield batch


class DecodeOptions(Struct, gc=False):
    to: Framework
    device: Any
    cast: CastOption
    writable: bool
    out: Any = None


def decode_item(data: bytes | Bytes, options: DecodeOptions) -> Any:
    if options.out is not None:
        return codec.decode_into(options.out, data, options.cast)
    return codec.decode_received(data, options.to, options.device, options.cast, options.writable)


def decode_items(values: Sequence[bytes | Bytes], item_sizes: Sequence[int], options: DecodeOptions) -> list[Any]:
    """The items in a reply's values."""
    if not item_sizes:
        return [decode_item(value, options) for value in values]
    items = []
    for value, bounds in zip(values, compute_item_bounds([*map(len, values)], item_sizes), strict=True):
        if len(bounds) > 2:
            items += codec.decode_each(value, bounds, options.to, options.device, options.cast, options.writable)
        else:
            items.append(decode_item(value, options))
    return items
