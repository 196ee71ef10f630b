"""What running an op needs from an array library, and the libraries without autograd."""
