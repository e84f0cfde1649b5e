"""What all operators share: the record, argument conversion, rounding, guards and summation."""
