"""What `/metrics` shows. Controllers keep every count, so that any ingress gives the same answer.

ingress: RequestMeter ─▶ Courier ── counts, with heartbeats ──▶ controller: GroupMeter
         exposition   ◀─ Courier ◀─ a snapshot, for each scrape ──┘
"""
