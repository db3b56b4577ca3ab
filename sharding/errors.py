"""Mesh errors."""


class MeshError(ValueError):
    """A mesh is misspelt, or does not fit the devices or the work."""
