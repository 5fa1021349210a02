"""Passes that join affine operators."""
