"""Speed and accuracy measurements. `make bench` runs the table; nothing here is a test."""
