"""A short script for each command. None of them knows another."""
