"""How the operator decides. Everything here is pure: no I/O, no clock, and no memory but `PolicyState`.

`decide.py` is the entry point. `acceptance.py` and `traffic.py` smooth the measurements. `speculation_k.py` and
`fallback.py` choose K. `scale.py`, `demand.py` and `capacity.py` choose the replicas.
"""
