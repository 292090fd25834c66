"""Locks, deadlines, wakeups and threads."""
