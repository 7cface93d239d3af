"""What the Flax and Haiku layers share. Nothing here imports a framework."""
