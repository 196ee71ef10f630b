"""What ops are built from."""
