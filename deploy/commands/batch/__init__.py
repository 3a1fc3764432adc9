"""`lockstep batch`: a file of requests in, a file of replies out, in constant memory and across any kill."""
