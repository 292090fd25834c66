"""The constant behind each of these rows of docs/limits.md, by area and description."""

CONSTANTS = {
    ("Files", "bytes of a TFRecord record"): "files.tfrecord.MAX_RECORD_BYTES",
    ("Files", "a model directory's index or configuration file"): "files.model_directory.MAX_JSON_BYTES",
}
