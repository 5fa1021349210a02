"""The steps of `fuse`. `pipeline` lists them in their order."""
