"""What each rank states about its shard, and the manifest into which the server merges those statements.

A piece is one box of one tensor. A piece that several ranks hold is stored by the first to claim it.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tensorferry.errors import DecodeError, InvalidArgument, LimitExceeded, Mismatch
from tensorferry.sharding.geometry import find_coverage_error
from tensorferry.values.arrays import validate_shape
from tensorferry.values.shards import Box

# Above the largest training jobs. It bounds the list of missing ranks in `stats`.
MAX_WORLD_SIZE = 1 << 20
# Of piece indices, offsets and placements, as they travel.
INDEX_DTYPE = np.dtype("<i8")
# What Python spends on a merged tensor and on one of its pieces, with up to about four axes.
_TENSOR_BYTES, _PIECE_BYTES = 800, 400

encode_record = msgspec.msgpack.encode


def decode_record[T](data: Any, record_type: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(data, type=record_type)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DecodeError(f"the description of a sharded value is malformed: {error}") from None


def decode_indices(data: Any) -> NDArray[np.int64]:
    if len(data) % INDEX_DTYPE.itemsize:
        raise DecodeError(f"an array of 64-bit indices cannot have {len(data):,} bytes")
    return np.frombuffer(bytes(data), INDEX_DTYPE)


class TensorLayout(Struct, array_like=True, gc=False):
    """The pieces that one rank holds of a tensor. None is empty."""

    path: str
    dtype: str
    shape: tuple[int, ...]
    is_weak: bool
    boxes: list[Box]


class ShardDescription(Struct, array_like=True, gc=False):
    # A list of `TensorLayout`. It stays the same from one step to the next.
    layout: bytes
    # For each path, a text that is equal on all ranks that agree on what is there.
    signature: bytes
    # The containers and scalars, with an empty array of its dtype for each tensor.
    skeleton: bytes


class TensorGeometry(Struct, array_like=True, gc=False):
    path: str
    tiling_index: int
    is_weak: bool


class Geometry(Struct, array_like=True, gc=False):
    tilings: list[tuple[tuple[int, ...], tuple[Box, ...]]]
    tensors: list[TensorGeometry]


class Manifest(Struct, array_like=True, gc=False):
    geometry: bytes
    # For each box of each tensor of `geometry`: the rank that stores it, and its offset in that rank's shard.
    placements: bytes
    # Each distinct one, in the order of the ranks.
    skeletons: list[bytes]
    # For each rank: where in a cluster its shard is, or nothing if it is on the manifest's server.
    locations: list[bytes]


class _MergedTensor(NamedTuple):
    layout: TensorLayout
    first_rank: int
    piece_ids: dict[Box, int]


class MergedLayout:
    """The layouts of several ranks. It is reused for as long as each rank sends the same layout."""

    def __init__(self) -> None:
        self.layouts: dict[int, bytes] = {}
        # For each rank, the ID of each of its pieces.
        self.piece_ids: dict[int, list[int]] = {}
        self._tensors: dict[str, _MergedTensor] = {}
        # For each piece, the first rank that held it.
        self._piece_ranks: list[int] = []
        # Of `layouts` and `piece_ids`.
        self._size = 0
        self._geometry: tuple[bytes, NDArray[np.int64]] | None = None

    @property
    def piece_count(self) -> int:
        return len(self._piece_ranks)

    def estimate_size(self) -> int:
        """Roughly the bytes that this object takes once it has its geometry."""
        return self._size + len(self._tensors) * _TENSOR_BYTES + self.piece_count * _PIECE_BYTES

    def add_layout(self, rank: int, data: bytes) -> None:
        """If it raises, this object must be discarded."""
        piece_ids, piece_ranks = [], self._piece_ranks
        for layout in decode_record(data, list[TensorLayout]):
            tensor = self._tensors.get(layout.path)
            if tensor is None:
                validate_shape(layout.shape, 1)
                tensor = self._tensors[layout.path] = _MergedTensor(layout, rank, {})
            elif layout.dtype != tensor.layout.dtype or layout.shape != tensor.layout.shape:
                raise Mismatch(
                    f"{_format_subject(layout.path)} is {_format_type(tensor.layout)} on rank {tensor.first_rank}, "
                    f"but {_format_type(layout)} on rank {rank}"
                )
            for box in layout.boxes:
                piece_ids.append(piece_id := tensor.piece_ids.setdefault(box, len(piece_ranks)))
                if piece_id == len(piece_ranks):
                    piece_ranks.append(rank)
        self.layouts[rank], self.piece_ids[rank] = data, piece_ids
        self._size += len(data) + 8 * len(piece_ids)

    def get_geometry(self) -> tuple[bytes, NDArray[np.int64]]:
        """The encoded `Geometry`, and the ID of each of its boxes. Raises unless the pieces tile every tensor."""
        if self._geometry is None:
            tilings: dict[tuple[tuple[int, ...], tuple[Box, ...]], int] = {}
            tensors, order = [], list[int]()
            for path, tensor in sorted(self._tensors.items()):
                boxes, tiling_count = tuple(sorted(tensor.piece_ids)), len(tilings)
                index = tilings.setdefault((tensor.layout.shape, boxes), tiling_count)
                if index == tiling_count:
                    self._check_coverage(tensor, boxes)
                tensors.append(TensorGeometry(path, index, tensor.layout.is_weak))
                order += map(tensor.piece_ids.__getitem__, boxes)
            self._geometry = encode_record(Geometry([*tilings], tensors)), np.array(order, np.int64)
        return self._geometry

    def _check_coverage(self, tensor: _MergedTensor, boxes: tuple[Box, ...]) -> None:
        shape, subject = tensor.layout.shape, _format_subject(tensor.layout.path)

        def format_pieces(listed: Iterable[Box]) -> str:
            return " and ".join(
                f"rank {self._piece_ranks[tensor.piece_ids[box]]} has shape {list(box.sizes)} at {list(box.offsets)}"
                for box in listed
            )

        for box in boxes:
            if not (box.is_within(shape) and all(box.sizes)):
                raise InvalidArgument(f"{subject} has shape {list(shape)}, but {format_pieces([box])}")
        try:
            index = find_coverage_error(shape, boxes)
        except LimitExceeded as error:
            raise error.add_context(subject) from None
        if index is None:
            return
        by_distance = sorted(boxes, key=lambda box: _compute_distance(box, index))
        if by_distance and not _compute_distance(by_distance[0], index):
            raise Mismatch(f"the shards of {subject} overlap at index {list(index)}: {format_pieces(by_distance[:2])}")
        nearest = format_pieces(by_distance[:2]) or f"rank {tensor.first_rank} has an empty shard"
        raise Mismatch(
            f"the shards of {subject}, of shape {list(shape)}, leave a gap at index {list(index)}: {nearest}"
        )


def merge_signature(merged: dict[str, tuple[str, int]], rank: int, signature: bytes) -> None:
    """Add a rank's signature to `merged`, which has the text for each path and the first rank that sent it."""
    for path, text in decode_record(signature, dict[str, str]).items():
        expected, first_rank = merged.setdefault(path, (text, rank))
        if text != expected:
            raise Mismatch(
                f"{_format_subject(path)} is {expected:.200} on rank {first_rank}, but {text:.200} on rank {rank}: "
                "give each rank's own values their own keys"
            )


def _compute_distance(box: Box, index: tuple[int, ...]) -> int:
    return sum(
        max(item.start - position, position - item.stop + 1, 0)
        for item, position in zip(box.slices, index, strict=True)
    )


def _format_subject(path: str) -> str:
    return path[:500] or "the value"


def _format_type(layout: TensorLayout) -> str:
    return f"{layout.dtype:.200}{list(layout.shape)}"
