"""Calls of every operator, to hold a backend against `reference`. `verify` and `hla doctor` run them."""
