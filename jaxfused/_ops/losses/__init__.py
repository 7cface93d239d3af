"""Losses and log-probabilities of logits that are already in memory."""
