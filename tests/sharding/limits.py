"""The constant behind each of these rows of docs/limits.md, by area and description."""

CONSTANTS = {
    ("Shards", "ranks of one version"): "sharding.manifests.MAX_WORLD_SIZE",
    ("Shards", "axes on which one tensor is split"): "sharding.geometry.MAX_SPLIT_AXES",
}
