"""The model directory, and the Hugging Face hub."""
