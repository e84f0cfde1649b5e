"""``sweep_shapes``: searching shapes, data and memory layouts for a failing case."""
