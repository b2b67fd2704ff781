"""The three model APIs. Each reads its request as a `Call`, and writes replies in its own shape."""
