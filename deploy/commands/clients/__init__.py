"""Clients of a running server: `lockstep status`, `lockstep chat`, and what `lockstep batch` shares with them."""
