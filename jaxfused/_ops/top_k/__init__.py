"""The largest values of a row."""
