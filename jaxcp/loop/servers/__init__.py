"""Sampling on a vLLM or SGLang server, in place of the mesh."""
