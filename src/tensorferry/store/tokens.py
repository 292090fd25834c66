"""Tokens, and the private files where local clients find generated ones by port."""

import contextlib
import os
import stat
import tempfile
from pathlib import Path

from tensorferry.errors import InvalidArgument, Unauthenticated
from tensorferry.net.address import is_loopback

_MAX_LENGTH = 4096
# Bounds the read if the path names a large file by mistake.
_MAX_FILE_LENGTH = 1 << 16


def resolve_token(token: str | None) -> str | None:
    """The caller's token, or else the one in the file `TENSORFERRY_TOKEN_FILE`, or else `TENSORFERRY_TOKEN`."""
    if token is None:
        if path := os.environ.get("TENSORFERRY_TOKEN_FILE"):
            return read_token(Path(path))
        token = os.environ.get("TENSORFERRY_TOKEN") or None
    return None if token is None else validate_token(token)


def read_token(path: Path) -> str:
    """The token in a file, without a byte order mark or surrounding whitespace."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            return validate_token(file.read(_MAX_FILE_LENGTH))
    except UnicodeDecodeError:
        # The decoder's own message would quote part of the token.
        raise InvalidArgument(f"the token file {path} is not UTF-8 text: save it as UTF-8 or ASCII") from None
    except OSError as error:
        raise InvalidArgument(f"cannot read the token file {path}: {error.strerror}") from error
    except InvalidArgument as error:
        raise InvalidArgument(f"{path} holds no usable token: {error}") from None


def validate_token(token: str) -> str:
    """Spaces and line ends around it do not count."""
    token = token.strip() if isinstance(token, str) else ""
    if not (0 < len(token) <= _MAX_LENGTH and token.isascii() and token.isprintable()):
        raise InvalidArgument(f"a token is one line of printable ASCII, 1 to {_MAX_LENGTH} characters long")
    return token


def _get_directory() -> Path:
    return Path(tempfile.gettempdir(), f"tensorferry-{os.geteuid()}")


def _is_private(directory: Path) -> bool:
    status = directory.lstat()
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077


def publish_token(token: str, ip: str, port: int) -> Path:
    directory = _get_directory()
    try:
        directory.mkdir(0o700, exist_ok=True)
        if not _is_private(directory):
            raise PermissionError("others can reach it")
        with tempfile.NamedTemporaryFile("w", dir=directory, delete=False) as file:
            file.write(token)
        return Path(file.name).replace(directory / f"{ip}-{port}.token")
    except OSError as error:
        raise Unauthenticated(f"cannot keep a token in {directory} ({error}): give the server one") from error


def find_token(ip: str, port: int) -> str | None:
    """The token of this user's server at a numeric address, which must be a loopback one."""
    directory = _get_directory()
    with contextlib.suppress(FileNotFoundError):
        if is_loopback(ip) and _is_private(directory):
            listen_ips = (ip, "::") if ":" in ip else (ip, "0.0.0.0", "::")
            paths = [path for listen_ip in listen_ips if (path := directory / f"{listen_ip}-{port}.token").exists()]
            # A killed server leaves its file behind, so the newest one belongs to the server that is listening.
            return max(paths, key=lambda path: path.stat().st_mtime_ns).read_text() if paths else None
    return None
