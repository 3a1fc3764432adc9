"""Sampling and scoring on a vocabulary that is split over the ranks. `sampler` has the whole sequence of kernels."""
