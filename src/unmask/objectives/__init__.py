"""What a training stage minimises, and the likelihood bound."""
