"""The kernels. Each thread of a team runs the same one on its share of the work; see `native.compiler`."""
