"""Adapters for PyTorch, Keras, TensorFlow, JAX, scikit-learn and Dask. Each imports only its own."""
