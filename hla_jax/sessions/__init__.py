"""Sessions: contexts that keep their cache between calls, and can be saved and resumed."""
