"""The keeper: the process that owns one workspace. It mounts its files, starts its shells and enforces its limits.

It is imported as a package of its own, without the rest of agentrl, and uses only the cheapest parts of the standard
library, since one starts for every episode. `pathlib`, `typing` and `dataclasses` would double the time that takes.
"""
