"""The benchmark of row ops, loss heads, expert layers and models: `python -m bench --help`."""
