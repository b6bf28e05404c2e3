"""Weights and adapters in safetensors files: their names, reading them and writing them."""
