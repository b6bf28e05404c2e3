"""Attention on one device. Kernels know nothing of meshes."""
