"""How the ranks of a group add up and exchange their results."""
