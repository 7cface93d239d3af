"""Wide rows on a Hopper thread-block cluster, which holds a row in shared memory."""
