"""Tests of every operator on a backend against `reference`. `verify` and `hla doctor` run them."""
