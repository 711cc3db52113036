"""Products and factorisations of the design matrix."""
