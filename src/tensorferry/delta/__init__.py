"""Patches between two versions of a value. Nothing here does I/O."""
