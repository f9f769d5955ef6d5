"""A training step as a C library. docs/exporting.md gives the interface and the file format."""
