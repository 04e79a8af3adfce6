"""The library's entry points. Import them from `precbisect` itself."""
