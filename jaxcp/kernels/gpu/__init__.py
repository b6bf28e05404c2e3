"""What all Triton kernels share: launching, interpreting and tuning their programs."""
