"""Sparse attention for one device's queries: choosing their keys, and attending to those alone."""
