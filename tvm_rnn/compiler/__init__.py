"""From a model to one shared library and its header."""
