"""Passes that prepare a model for 8 bits."""
