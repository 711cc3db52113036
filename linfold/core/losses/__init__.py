"""Per-row losses and their derivatives. None of them sees the features."""
