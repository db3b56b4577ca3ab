"""Tool calls: which ones a request permits, and how each family writes them."""
