"""Finds, reads and writes files and frames, whatever their columns mean."""
