"""`inspect`, `bench` and `verify`."""
