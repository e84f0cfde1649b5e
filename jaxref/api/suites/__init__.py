"""Running many cases in worker processes."""
