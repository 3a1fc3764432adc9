"""The ranks of one model replica: starting them, forming them into a group, and talking to them."""
