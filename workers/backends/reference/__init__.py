"""The reference back end: plain PyTorch on any device. It is the oracle for the others, not fast."""
