"""CPU kernels, compiled by Numba. Importing any of these modules imports Numba."""
