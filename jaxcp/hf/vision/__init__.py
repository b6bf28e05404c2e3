"""What a Hugging Face folder says of images: its vision encoder and its image processor."""
