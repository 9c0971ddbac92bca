"""From the weights of each layer to the files of a checkpoint."""
