"""The native thread pool."""
