"""Addresses, sockets, TLS, the event loop, and the blocking and asyncio backends."""
