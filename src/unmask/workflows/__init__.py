"""Whole jobs, put together from the layers below."""
