"""What 8 bits would do to a model, and exact rewrites that lessen it. Every `fuse` imports this, so it stays empty."""
