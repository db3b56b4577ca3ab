"""Reads the rows of a user's file, in any of the formats, and says what its columns and cells mean."""
