"""What the service and replay decide, with no I/O: batches in, what to emit and store out."""
