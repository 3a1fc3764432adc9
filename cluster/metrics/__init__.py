"""What `/metrics` shows. Controllers keep every count, so that any ingress gives the same answer.

ingress: RequestMeter ─▶ MetricsRelay ── counts, with heartbeats ──▶ controller: GroupMeter
         exposition   ◀─ MetricsRelay ◀─ a snapshot, for each scrape ──┘
"""
