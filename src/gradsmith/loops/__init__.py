"""The loop IR: scalar expressions over buffers, and the statements that make up a kernel."""
