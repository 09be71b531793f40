"""All that needs a real GPU: `make gpu-check`."""
