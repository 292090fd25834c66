"""The server. One thread owns its state, and only functions run on others."""
