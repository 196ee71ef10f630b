"""What users build with: kernels, ops and formulas of their own, and checks of those."""
