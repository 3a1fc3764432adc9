"""The fused operations that a model is written against, once for each kind of device."""
