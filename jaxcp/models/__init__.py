"""The decoder, built from a description and shared blocks."""
