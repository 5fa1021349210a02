"""Fitting a model with Relus to the original, and measuring how far it drifts."""
