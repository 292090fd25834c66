"""The value model: dtypes, arrays, composites, nests and the class registry."""
