"""Reading and writing a model's tensors as files."""
