"""The loss, the step, and the run around it."""
