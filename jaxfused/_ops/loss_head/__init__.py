"""The output projection together with its loss, a chunk of tokens at a time."""
