"""The description of the HTTP API: `/openapi.json`, and the `/docs` page that is drawn from it."""
