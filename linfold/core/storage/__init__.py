"""What linfold writes to disk, and how it reads what earlier releases wrote."""
