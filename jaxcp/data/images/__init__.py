"""From the images that records name to their tokens, and to the pixels of a batch."""
