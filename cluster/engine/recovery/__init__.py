"""What a group does after a failure, and how it finds a request that causes one."""
