"""The `lockstep` command, its settings, and the Ray Serve application."""
