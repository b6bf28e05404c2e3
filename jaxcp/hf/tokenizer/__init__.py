"""Tokenizers and their chat templates: loading, using and saving them."""
