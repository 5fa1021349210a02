"""Passes that replace what a target cannot run."""
