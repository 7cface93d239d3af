"""Addressing, masking, tiling and launching, written once for every kernel."""
