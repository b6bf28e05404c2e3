"""A run's folder in a bucket: its local mirror, the changes that are written through, and the lease on it."""
