"""Text to tokens and back: the vocabulary, the chat format, and the reading of replies."""
