import pytest

import tensorferry as ferry
from tensorferry.operations.settings import parse_size
from tensorferry.store.tokens import read_token


@pytest.mark.parametrize(
    ("size", "spellings"),
    [
        (8 << 30, ["8G", "8g", "8Gi", "8GiB", "8 gib", " 8192M\r\n", "8\u00a0GiB", "8589934592"]),
        (512 * 10**6, ["512 MB", "512mb", "0.512GB", ".512 GB", "512000000 bytes", "512000000B"]),
        (3 << 39, ["1.5T"]),
    ],
)
def test_parse_size_accepts_common_spellings(size, spellings):
    assert {parse_size(text) for text in spellings} == {size}


@pytest.mark.parametrize("text", ["", "G", "0", "-1G", "1,5G", "1,500 MB", "1.500", "8 gigs", "50%", "inf", "9" * 5000])
def test_parse_size_rejects_invalid_or_ambiguous_text(text):
    with pytest.raises(ferry.InvalidArgument, match="such as 8G"):
        parse_size(text)


@pytest.mark.parametrize(
    "content", [b"s3cret", b"s3cret\n", b"s3cret\r\n\r\n", b"\xef\xbb\xbfs3cret\r\n", b" s3cret \r"]
)
def test_read_token_strips_bom_and_whitespace(tmp_path, content):
    (tmp_path / "token").write_bytes(content)
    assert read_token(tmp_path / "token") == "s3cret"


@pytest.mark.parametrize("content", [b"", b"\n", b"s3cret\nother\n", "s3cret".encode("utf-16"), b"s3cret\xff"])
def test_invalid_token_file_error_names_path_and_omits_content(tmp_path, content):
    (tmp_path / "token").write_bytes(content)
    with pytest.raises(ferry.InvalidArgument, match=str(tmp_path)) as exception_info:
        read_token(tmp_path / "token")
    assert "s3cret" not in str(exception_info.value)
