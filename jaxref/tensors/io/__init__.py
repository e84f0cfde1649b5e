"""Tensor files, raw dumps and descriptors, and which files may be overwritten."""
