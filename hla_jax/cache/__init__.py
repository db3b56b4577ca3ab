"""What sequences keep between steps: the arrays, and the account of who holds which part."""
