"""The error model, and the error rules that several operators share."""
