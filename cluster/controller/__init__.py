"""The controller: it joins an engine to a worker group, and serves ingresses."""
