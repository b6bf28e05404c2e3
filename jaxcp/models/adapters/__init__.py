"""LoRA, and its dropout."""
