"""What writes roll-outs: a model in this process, or a server."""
