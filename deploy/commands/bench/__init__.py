"""`lockstep bench`: throughput and latency of any OpenAI-compatible server."""
