"""Compression to any tolerance: `C ≈ UΛUᵀ + QᵀHQ`, with every number rounded and entropy-coded."""
