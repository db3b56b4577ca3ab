"""What `hla doctor` finds out: the set-up, and whether a device computes correctly."""
