"""Who is in a job that may lose ranks and get them back."""
