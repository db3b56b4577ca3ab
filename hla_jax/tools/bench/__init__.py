"""The benchmarks that `hla bench` runs."""
