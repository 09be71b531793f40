"""What a search costs beside a plain loop: memory, time, bytes written and validation."""
