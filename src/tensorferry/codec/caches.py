"""Header caches. Programs send a few shapes repeatedly."""

# Header bytes per cache; parsed, they take about 20 times as much. This holds the header of a nest
# of 100,000 leaves, or those of 8,000 dense tensors.
_CAPACITY = 1 << 21
_ENTRY_WEIGHT = 256


class Cache[Key, Value](dict[Key, Value]):
    """A dict that is cleared when full, so that a hit needs no bookkeeping."""

    weight = 0

    def insert(self, key: Key, value: Value, weight: int = 0) -> Value:
        """Store and return `value`, whose size is in proportion to `weight` bytes."""
        weight += _ENTRY_WEIGHT
        if weight <= _CAPACITY:
            if self.weight + weight > _CAPACITY:
                self.clear()
                self.weight = 0
            self.weight += weight
            self[key] = value
        return value
