"""The limits on a value. Input that exceeds one is refused before memory is allocated for it."""

# Containers or variants inside each other. Real nests are about ten deep; Python's recursion limit is 1,000 frames.
MAX_DEPTH = 100

# Leaves, containers and keys in one nest. The largest checkpoints have a few hundred thousand tensors.
MAX_NODES = 1 << 24

# Elements of one variant tensor, and tensors of one variant. Each costs a Python object and microseconds to read.
MAX_VARIANTS = 1 << 20

# What `decode` allocates beyond the size of its input unless `max_bytes` says otherwise. Only TensorFlow's fill rule
# lets a message stand for much more than it holds, and its writers use that for constants, which are seldom this large.
MAX_EXPANSION = 1 << 28
