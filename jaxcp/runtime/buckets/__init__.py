"""S3 and Google Cloud Storage: their addresses, their objects, and local copies of those."""
