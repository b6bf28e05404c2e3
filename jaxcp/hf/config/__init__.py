"""What a model's `config.json` means."""
