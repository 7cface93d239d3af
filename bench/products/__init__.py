"""The benchmark of the ops that multiply matrices: the loss head and the experts."""
