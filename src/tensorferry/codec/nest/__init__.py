"""The nest format: a header that describes a whole value, then its aligned payloads."""
