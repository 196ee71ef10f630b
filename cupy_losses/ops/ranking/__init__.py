"""Similarities, and the losses and metrics of ranking."""
