"""A mixture-of-experts router, and its sort by expert."""
