"""Data readers, tokenizers and batching."""
