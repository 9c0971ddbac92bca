"""The CPU back end: generated vector kernels, dealt to PyTorch's threads by drivers."""
