"""How `hla bench` shows each benchmark's report."""
