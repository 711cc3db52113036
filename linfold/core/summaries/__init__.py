"""Small immutable values with an associative `+`, to which workers reduce rows."""
