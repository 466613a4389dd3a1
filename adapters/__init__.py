"""An adapter for each framework. None is imported until you ask for it."""
