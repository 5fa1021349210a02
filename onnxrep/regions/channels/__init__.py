"""Removing the channels that are constant or that nothing reads."""
