"""The Lightning strategy and its collaborators."""
