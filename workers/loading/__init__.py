"""From a hub name or a folder to one rank's slices of the weights."""
