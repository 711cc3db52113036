"""The samplers, and what takes their rows apart and puts them together again in the kind that they came."""
