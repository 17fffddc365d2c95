"""The HTTP server: its routes, their bodies, and the batching of requests."""
