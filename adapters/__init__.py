"""Adapters for PyTorch, Keras, TensorFlow, scikit-learn and Dask. Each imports only its own."""
