"""What `surrogate` and `equations` share: a sample of the rows, a QR factor and the result."""
