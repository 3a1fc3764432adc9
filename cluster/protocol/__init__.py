"""What ingresses, controllers and engines say to each other, and the channel that carries it."""
