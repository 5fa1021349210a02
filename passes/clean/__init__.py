"""Passes that remove what an exporter left behind."""
