"""Index maps: what a run of operators that only move data does, however it is spelled.

`layout` follows strided views exactly, at any sizes. `probe` pushes indices through what tables and masks steer.
"""
