"""The kinds of layer, and the decoder that runs a list of them."""
