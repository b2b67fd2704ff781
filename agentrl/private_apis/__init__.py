"""Every use of a private or undocumented name of Ray, torch, transformers and vLLM, in one module for each library.

A new release may change any of them without notice. tests/test_private_apis.py shows when one has.
"""
