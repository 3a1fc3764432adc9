"""What a rank will hold and whether that fits, from `config.json` alone. The server sizes itself by the same sums."""
