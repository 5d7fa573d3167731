"""Staging of GPU tensors through host memory."""
