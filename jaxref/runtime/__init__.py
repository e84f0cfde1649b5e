"""Running graphs: evaluate, compile, and stream batches through the compiled program."""
