"""Passes that change what a model computes."""
