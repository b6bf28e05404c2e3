"""Checkpoints: named arrays in Orbax's format, and a record of the run. Nothing here knows a model's code."""
