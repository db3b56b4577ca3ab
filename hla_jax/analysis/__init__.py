"""Tools for a newly released model: `inspect`, `diff` and `verify`."""
