"""Softmax, log-softmax and attention's masked softmax."""
