"""From files to batches: documents, the token cache, rows."""
