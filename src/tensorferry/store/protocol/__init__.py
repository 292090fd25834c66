"""The store's own protocol, with no I/O: its messages, its framing and its states. See docs/protocol.md."""
