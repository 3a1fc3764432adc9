"""Where a server runs: a private or a joined Ray, signals, and listening."""
