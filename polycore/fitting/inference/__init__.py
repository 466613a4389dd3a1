"""Standard errors, intervals and tests of a least-squares fit."""
