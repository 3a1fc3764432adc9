"""From flags, files and variables to the checked description of a server."""
