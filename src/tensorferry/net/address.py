"""Network addresses as users type them."""

import ipaddress
import re
from typing import NamedTuple
from urllib.parse import urlsplit

from tensorferry.errors import InvalidArgument

_SCHEME = re.compile(r"^(grpc://|tcp://|dns:///|(dns|ipv4|ipv6):(?!\d+$))")
# `unix:7311` is a host named unix.
_UNIX_TARGET = re.compile(r"unix(?P<abstract>-abstract)?:(?!\d+$)(//(?=/))?(?P<path>[^\0]+)")


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @classmethod
    def parse(cls, text: str, default_port: int | None = None) -> Address:
        """Read `host:port`, `[v6]:port`, `:port` for 127.0.0.1, or gRPC's `dns:///host:port` and `ipv4:host:port`."""
        problem = f"{text!r} is not an address: write HOST:PORT, such as 127.0.0.1:7311 or [::1]:7311"
        try:
            netloc = _SCHEME.sub("", text.strip()).removesuffix("/")
            parts = urlsplit("//" + re.sub(r"^(?=:\d+$)", "127.0.0.1", netloc))
            host, port = parts.hostname, default_port if parts.port is None else parts.port
            if host is None or port is None or host.isdigit() or parts.path or parts.query or "@" in parts.netloc:
                raise InvalidArgument(problem)
            return cls(host.encode("idna").decode(), port)
        except ValueError, TypeError, AttributeError:
            raise InvalidArgument(problem) from None


class UnixAddress(NamedTuple):
    """`path` starts with a NUL byte for an abstract socket."""

    path: str

    def __str__(self) -> str:
        return f"unix-abstract:{self.path[1:]}" if self.path.startswith("\0") else f"unix:{self.path}"


type Target = Address | UnixAddress


def parse_target(text: str, default_port: int | None = None) -> Target:
    """`Address.parse`, and also gRPC's `unix:path`, `unix:///absolute/path` and `unix-abstract:name`."""
    if isinstance(text, str) and (match := _UNIX_TARGET.fullmatch(text.strip())):
        return UnixAddress(("\0" if match["abstract"] else "") + match["path"])
    return Address.parse(text, default_port)


def is_loopback(ip: str) -> bool:
    """Whether a numeric address belongs to this host alone."""
    parsed = ipaddress.ip_address(ip)
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback
