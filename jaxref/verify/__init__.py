"""Checking a device's tensors: criteria, derived bounds, verdicts and fault locations."""
