"""Writing a model in a vendor's format."""
