"""The constant behind each of these rows of docs/limits.md, by area and description."""

CONSTANTS = {
    ("Values", "rank of a tensor"): "values.arrays.MAX_RANK",
    ("Values", "bytes of a tensor"): "values.arrays.MAX_NBYTES",
    ("Values", "containers inside each other"): "values.limits.MAX_DEPTH",
    ("Values", "leaves, containers and keys in a nest"): "values.limits.MAX_NODES",
    ("Values", "elements of a variant tensor, or tensors of a variant"): "values.limits.MAX_VARIANTS",
    ("Values", "variants inside each other"): "codec.tensor_proto.reader._MAX_VARIANT_DEPTH",
    ("Values", "decoded size beyond the input's, unless `max_bytes=` allows more"): "values.limits.MAX_EXPANSION",
    ("Values", "keys of one dict with the same hash"): "values.kinds._MAX_KEYS_PER_HASH",
    ("Values", "indices of a nest's composites, as a multiple of its size"): "codec.nest.layouts._MAX_INDEX_REUSE",
    ("Values", "bytes of a message that protobuf parses"): "codec.wire.MAX_MESSAGE",
    ("Values", "characters of a debug string"): "codec.tensor_proto.debug_strings.MAX_LENGTH",
    ("Values", "characters of `describe`"): "codec.inspection._MAX_DESCRIPTION",
    ("XLA", "tuples inside each other"): "xla.literal.MAX_TUPLE_DEPTH",
    ("XLA", "bound of a dynamic dimension"): "xla.literal.MAX_BOUND",
}
