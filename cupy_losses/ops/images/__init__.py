"""Ops on whole images."""
