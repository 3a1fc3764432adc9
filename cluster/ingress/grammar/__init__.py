"""Grammars for llguidance: written from what a request asks for, and checked before any engine sees them."""
