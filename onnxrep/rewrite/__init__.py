"""Rules, their context, and the driver that alone edits a graph."""
