"""The masked CRC-32C of TensorFlow's files."""

from typing import Any

from google_crc32c import extend as extend_crc
from google_crc32c import value as compute_crc

__all__ = ["compute_crc", "extend_crc", "mask_crc"]


def mask_crc(crc: Any) -> Any:
    """The stored form of an int or a uint32 array of CRCs: rotated right by 15 bits, plus a constant."""
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF
