"""Arrays from `client.empty`, which `put(move=True)` stores with no copy."""

import functools
import math
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from tensorferry import codec, frameworks
from tensorferry.errors import Error, InvalidArgument
from tensorferry.memory import pool
from tensorferry.net.backends import IOBackend
from tensorferry.store.client.manager import ConnectionManager
from tensorferry.store.client.transfer.base import Reservation
from tensorferry.store.client.transfer.mappings import MovableBlock
from tensorferry.store.protocol.constants import INLINE_THRESHOLD_BYTES
from tensorferry.values import arrays, dtypes, nests
from tensorferry.values.arrays import Array


class MovableArrays:
    def __init__(self) -> None:
        # By the `id` of each live array: the shared memory that holds it, if any does.
        self._reservations: dict[int, tuple[Reservation | None, weakref.ref[Array]]] = {}

    async def allocate(
        self, manager: ConnectionManager, backend: IOBackend, shape: int | Iterable[int], dtype: Any
    ) -> Array:
        dtype_info = dtypes.resolve(dtype)
        sizes = arrays.validate_shape(shape, dtype_info.numpy.itemsize)
        size = math.prod(sizes) * dtype_info.itemsize
        reservation = None
        if size < INLINE_THRESHOLD_BYTES or not dtype_info.tf_enum:
            array = arrays.empty(sizes, dtype_info)
        else:
            header = codec.encode_dense_header(dtype_info.numpy, sizes)
            reservation = await manager.reserve(backend, len(header) + size, len(header))
            if reservation and reservation.slab:
                assert not isinstance(reservation.data, Error)
                data = np.asarray(MovableBlock(reservation.slab, reservation.offset, reservation.data))
                reservation = reservation._replace(data=data)
            else:
                data = pool.allocate_pooled(len(header) + size, len(header))
            data.data[: len(header)] = header
            array = np.ndarray(sizes, dtype_info.numpy, data, len(header))
        # The callback runs no Python code, so `KeyboardInterrupt` cannot leave the entry for another array's `id`.
        reference = weakref.ref(array, functools.partial(self._reservations.pop, id(array)))
        self._reservations[id(array)] = reservation, reference
        return array

    def list_arrays(self, value: Any) -> list[Array]:
        """The tensors of `value`, which must all have come from `allocate`."""
        leaves, structure = nests.flatten(value)
        for index, leaf in enumerate(leaves):
            if id(leaf) not in self._reservations and frameworks.is_tensor(leaf):
                error = InvalidArgument("move=True takes only the very arrays that this client's `empty` returned")
                raise nests.add_error_path(error, nests.format_leaf_path(structure, index))
        return [leaf for leaf in leaves if id(leaf) in self._reservations]

    def find_reservation(self, value: Any, encoded: codec.EncodedValue) -> Reservation | None:
        """The shared memory that already holds exactly the bytes of `encoded`, if there is any.

        This process can no longer write that memory, so a second move of `value` copies it.
        """
        reservation, _ = self._reservations.get(id(value), (None, None))
        if reservation is None or isinstance(data := reservation.data, Error):
            return None
        block = data.base
        assert isinstance(block, MovableBlock)
        if not block.is_shared or len(encoded.frames) != 2 or len(data) != encoded.size:
            return None
        header, payload = encoded.frames
        is_in_place = np.may_share_memory(np.frombuffer(payload, np.uint8), data)
        if not is_in_place or data.data[: encoded.header_size] != header:
            return None
        block.make_private()
        return reservation
