"""What every other folder builds on: errors, settings, requests, paths and the hardware."""
