"""`--where`: a SQL condition, the rows that meet it, and the files and row groups that cannot."""
