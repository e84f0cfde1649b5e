"""The cause of a fault: candidate variants, error patterns, fault coverage and element traces."""
