"""Scoring what a model, or any other system, writes: quality, fluency, diversity and reports."""
