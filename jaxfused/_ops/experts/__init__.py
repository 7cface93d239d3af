"""What follows a router: rows sorted by expert, their products, and the whole layer."""
