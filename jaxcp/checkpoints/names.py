"""The names that both a run's folder and its mirror of a bucket go by."""

PARTIAL = ".partial"
MANIFEST, STATE = "checkpoint.json", "state"
