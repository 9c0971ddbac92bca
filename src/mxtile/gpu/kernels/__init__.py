"""Code that runs on the GPU. Arguments in capitals are known when a kernel is compiled."""
