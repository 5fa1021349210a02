"""What a chip accepts, as data."""
