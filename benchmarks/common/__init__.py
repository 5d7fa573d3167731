"""What more than one benchmark uses."""
