"""The public classes and functions, which ``jaxref`` re-exports."""
