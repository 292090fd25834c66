import pytest

import tensorferry as ferry
from tensorferry.codec import wire
from tensorferry.codec.tensor_proto import dense


def test_varints_match_protobuf():
    for number in [0, 1, -1, -(2**63), *(2**bits + step for bits in range(7, 63, 7) for step in (-1, 0))]:
        data = wire.encode_varint(number)
        assert (
            dense.messages.TensorProto(int64_val=[number]).SerializeToString()
            == wire.encode_prefix(10, len(data)) + data
        )
        assert wire.read_varint(b"\xff" + data + b"\xff", 1) == (number % 2**64, len(data) + 1)


def test_fields_of_every_wire_type_are_located_and_groups_skipped():
    data = b"\x08\x96\x01" + b"\x11" + bytes(8) + b"\x1b\x08\x01\x1c" + b"\x22\x02hi" + b"\x2d" + bytes(4)
    assert list(wire.iterate_fields(data)) == [(1, 0, 1, 3), (2, 1, 4, 12), (4, 2, 18, 20), (5, 5, 21, 25)]


@pytest.mark.parametrize(
    "data", [b"\x08", b"\x08" + b"\x80" * 10 + b"\0", b"\x12\x05a", b"\0\0", b"\x0f", b"\x0b", b"\x0c"]
)
def test_broken_framing_is_refused(data):
    with pytest.raises(ferry.DecodeError):
        list(wire.iterate_fields(data))


def test_small_frames_are_joined_and_large_ones_kept():
    large = memoryview(bytes(wire.BORROW_THRESHOLD_BYTES))
    merged = wire.coalesce_frames([b"", b"a", b"b", large, b"", large, b"c"])
    assert merged == [b"ab", large, large, b"c"]
    assert merged[1] is large
