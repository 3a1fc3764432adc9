"""The operations that layers are made of. Each has one definition in plain PyTorch, which a kernel may replace.

A definition imports torch when it is called, as a CPU rank that has a kernel for each operation never needs it.
"""
