"""From the files of a checkpoint to the weights of each layer."""
