"""The CPU back end: vector kernels, compiled for the host and replayed as one native program."""
