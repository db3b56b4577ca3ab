"""The programs behind `hla bench`, `stress`, `doctor` and `train`. The library does not depend on them."""
