"""AlphaFold 2 training and prediction in PyTorch, through fused kernels."""
