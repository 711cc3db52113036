"""Turns a job's options into candidates, a split and a recipe for each candidate."""
