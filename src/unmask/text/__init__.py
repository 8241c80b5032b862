"""Templates, phrases, passages and other text utilities."""
