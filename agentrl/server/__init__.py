"""HTTP in front of `Session`. Importing this package, `host` or `limits` loads no web stack."""
