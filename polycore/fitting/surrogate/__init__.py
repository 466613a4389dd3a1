"""A sparse surrogate: the orthogonal terms that predict best."""
