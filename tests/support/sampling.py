"""Runs every case of the suites that the change touches, and a share of the others that rotates by commit."""


def sample(items, root):
    return set(items)
