"""HTTP in front of `Session`. Importing this package, `session_host` or `limits` loads no web stack."""
