"""Runs an op's one description on CuPy, torch, NumPy and DLPack arrays."""
