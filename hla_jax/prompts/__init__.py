"""Text to tokens and back: vocabularies, chat formats, images and reply parsing."""
