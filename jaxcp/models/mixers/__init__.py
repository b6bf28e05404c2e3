"""The half of a layer that looks along the sequence: attention and recurrences."""
