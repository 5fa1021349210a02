"""Training against the original in torch, which only this package imports."""
