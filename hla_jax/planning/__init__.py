"""Estimates a model's memory and speed on given chips, from its config alone."""
