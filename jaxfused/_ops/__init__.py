"""What each op means: its public function, checks, jnp reference and derivative."""
