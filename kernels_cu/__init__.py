"""CUDA sources, and what compiles, validates and launches them on a GPU or in the simulator."""
