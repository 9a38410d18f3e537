"""Finds the image or the packages behind a red gate."""
