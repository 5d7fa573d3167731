"""The ring under a loop that the user writes with Fabric."""
