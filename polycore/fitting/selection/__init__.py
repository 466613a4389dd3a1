"""What `surrogate` and `equations` share: a sample of the rows, its terms and the result."""
