"""The `hla` command."""
