"""The sampling loop and the rules it follows."""
