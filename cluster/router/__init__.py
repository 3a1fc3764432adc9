"""The ingress's side of generation: choosing a group, and resuming requests when one is lost."""
