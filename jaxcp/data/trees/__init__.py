"""Prefix trees: a record is a set of sequences, and a row holds each of their distinct beginnings once."""
