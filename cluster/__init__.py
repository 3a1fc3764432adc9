"""Everything above the ranks: ingress, router, controller, engine and worker group."""
