"""Ops on tensors: autograd, torch.compile and torch.export."""
