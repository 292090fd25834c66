"""The constant behind each of these rows of docs/limits.md, by area and description."""

CONSTANTS = {
    ("Server", "a token file"): "store.tokens._MAX_FILE_LENGTH",
}
