"""Context parallelism: the only code that moves tokens between devices."""
