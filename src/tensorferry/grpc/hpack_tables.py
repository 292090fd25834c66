"""Header compression by the hpack library, with a cache of repeated blocks."""

import logging
import re
from collections.abc import Callable
from typing import Any

import hpack
from hpack.table import HeaderTable

from tensorferry.grpc.frames import ErrorCodes, Http2Violation
from tensorferry.grpc.headers import Fields, Headers

# At DEBUG it logs every header, and so tokens.
logging.getLogger("hpack").setLevel(logging.INFO)

# A call has three blocks, and once their fields are in the table each takes a few bytes.
_MAX_CACHE_ENTRIES = 16
_MAX_CACHED_BLOCK_BYTES = 256
# RFC 9113, section 8.2.1. Values are not checked: gRPC servers send a `grpc-message` that starts or ends with a space.
_is_valid_name = re.compile(rb":?[!-9;-@\[-~]+").fullmatch


class _BlockCache[Key, Result](dict[Key, Result]):
    """Results for blocks that do not modify the dynamic table. They are valid until the table changes."""

    def compute_and_insert(self, key: Key, table: HeaderTable, compute: Callable[[], tuple[Result, int]]) -> Result:
        """`compute` returns the result, and the length of the block."""
        before = table.dynamic_entries.copy(), table.maxsize, table.resized
        result, length = compute()
        if before != (table.dynamic_entries, table.maxsize, table.resized) or len(self) >= _MAX_CACHE_ENTRIES:
            self.clear()
        elif length <= _MAX_CACHED_BLOCK_BYTES:
            self[key] = result
        return result


class Decoder:
    def __init__(self, max_header_bytes: int) -> None:
        self._decoder = hpack.Decoder(max_header_bytes)
        self.cache: _BlockCache[bytes, Headers | None] = _BlockCache()

    def decode(self, block: bytes) -> Headers | None:
        """The fields, which the caller must not modify; or None if a name is invalid."""
        return self.cache.get(block) or self.cache.compute_and_insert(
            block, self._decoder.header_table, lambda: (self._decode_uncached(block), len(block))
        )

    def _decode_uncached(self, block: bytes) -> Headers | None:
        try:
            fields: Any = self._decoder.decode(block, raw=True)
        except (hpack.HPACKError, ValueError) as error:
            is_oversized = isinstance(error, hpack.OversizedHeaderListError)
            reason = ErrorCodes.ENHANCE_YOUR_CALM if is_oversized else ErrorCodes.COMPRESSION_ERROR
            # hpack's own text may quote a header, and so a token.
            raise Http2Violation(f"a header block cannot be decoded: {type(error).__name__}", reason) from None
        return dict(fields) if all(_is_valid_name(name) for name, _ in fields) else None


class Encoder:
    def __init__(self) -> None:
        self._encoder = hpack.Encoder()
        self._cache: _BlockCache[tuple[Any, ...], bytes] = _BlockCache()

    def encode(self, fields: Fields) -> bytes:
        return self._cache.get(key := tuple(fields)) or self._cache.compute_and_insert(
            key, self._encoder.header_table, lambda: (block := self._encoder.encode(fields, huffman=False), len(block))
        )

    def limit_table_size(self, size: int) -> None:
        """The table only shrinks. A peer may offer one of 4 GiB, which would keep every header that we send it."""
        if size < self._encoder.header_table.maxsize:
            self._encoder.header_table.maxsize = size
            self._encoder.table_size_changes[:] = [size]
            self._cache.clear()
