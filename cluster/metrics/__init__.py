"""What `/metrics` shows. Each process keeps what it counts, and the ingress that is scraped adds it all up.

controller: GroupMeter ── a MetricsSnapshot, when asked ──▶ exposition, in any ingress
ingress:    JobMeter ─▶ IngressCounts ─▶ CountStore ─────────┘
"""
