"""The output projection together with its loss, so that the logits never exist in full."""
