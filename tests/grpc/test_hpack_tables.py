"""The header block cache, compared with hpack on the same traffic."""

import random

import hpack
import pytest

from tensorferry.grpc import hpack_tables


@pytest.mark.parametrize("seed", range(20))
def test_cached_codec_matches_hpack(seed):
    rng = random.Random(seed)
    ours, plain, decoder = hpack_tables.Encoder(), hpack.Encoder(), hpack_tables.Decoder(1 << 16)
    # The largest values push all else out of the table, or do not fit in it.
    fields = [(b"key-%d" % (n % 3), b"%d" % n * rng.choice([1, 1, 1, 900, 5000])) for n in range(8)]
    blocks = [rng.sample(fields, rng.randint(1, 3)) for _ in range(6)]
    block, hit_count = blocks[0], 0
    for _ in range(200):
        if rng.random() < 0.3:
            block = rng.choice(blocks)
        if rng.random() < 0.02 and plain.header_table_size > 300:
            plain.header_table_size //= 2
            ours.limit_table_size(plain.header_table_size)
        data = ours.encode(block)
        assert data == plain.encode(block, huffman=False)
        hit_count += data in decoder.cache
        assert decoder.decode(data) == dict(block)
    assert hit_count


def test_cache_is_bounded_for_unique_blocks():
    encoder, decoder = hpack.Encoder(), hpack_tables.Decoder(1 << 16)
    for number in range(1000):
        decoder.decode(encoder.encode([(b"id", b"%d" % number, True)]))
    assert len(decoder.cache) <= 16
