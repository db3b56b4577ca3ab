"""The checks of `hla doctor`: the set-up, and whether a device computes correctly."""
