"""Measuring a model on samples, and fitting its weights to them."""
