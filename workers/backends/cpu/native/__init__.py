"""What kernels are made of and run by: vectors, register tiles, the compiler, and programs."""
