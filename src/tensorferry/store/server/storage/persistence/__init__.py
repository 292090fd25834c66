"""The data directory, which keeps names and queues across restarts. docs/persistence.md describes its format."""
