"""TLS settings for clients and servers."""

import os
import ssl
from dataclasses import dataclass

from tensorferry.errors import InvalidArgument

FilePath = str | os.PathLike[str]


@dataclass(frozen=True)
class TLS:
    """PEM files for one end of a connection.

    A server needs `cert` and `key`; with `ca` it also demands a client certificate signed by it (mutual TLS).
    A client verifies the server against `ca`, or else the system's authorities, and shows `cert` if it has one.
    `server_name` is the name to verify and the HTTP/2 `:authority`, where that is not the host dialled.
    """

    cert: FilePath | None = None
    key: FilePath | None = None
    ca: FilePath | None = None
    server_name: str | None = None

    def create_context(self, *, server_side: bool) -> ssl.SSLContext:
        """Load the files."""
        if self.cert is None and (server_side or self.key is not None):
            raise InvalidArgument("TLS needs a certificate: pass TLS(cert=..., key=...)")
        try:
            purpose = ssl.Purpose.CLIENT_AUTH if server_side else ssl.Purpose.SERVER_AUTH
            context = ssl.create_default_context(purpose, cafile=None if self.ca is None else os.fspath(self.ca))
            if self.cert is not None:
                # Without a password, OpenSSL would prompt on the terminal for an encrypted key.
                context.load_cert_chain(self.cert, self.key, password="")
        except OSError as error:
            raise InvalidArgument(f"cannot load the unencrypted PEM files of {self}: {error}") from error
        if self.ca is not None:
            context.verify_mode = ssl.CERT_REQUIRED
            # The strict profile rejects a CA without a key usage extension, which `openssl req -x509` makes.
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        # RFC 9113, section 9.2.
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.options |= ssl.OP_NO_RENEGOTIATION
        context.set_ciphers("ECDHE+AESGCM:ECDHE+CHACHA20")
        context.set_alpn_protocols(["h2"])
        return context


def resolve_client_tls(tls: TLS | bool | None) -> TLS | None:
    """`True` stands for the system's authorities."""
    return TLS() if tls is True else tls or None
