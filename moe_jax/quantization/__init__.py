"""Formats that hold weights in fewer bits."""
