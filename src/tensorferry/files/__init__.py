"""Reading and writing files, one module a format.

A format's module has `read_file(path)`, and `write_file(path, value)` if the format can be written. It may have
`read_spec(path)`. `formats` selects the module, and `access` has the entry points.
"""
