"""The conformance checks: a module for each kind. A check is a function, named as it is listed."""
