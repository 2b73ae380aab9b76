"""How the operator decides. Everything here is pure: no I/O, no clock, and no memory but `PolicyState`.

`decide.py` is the entry point. `acceptance.py` and `traffic.py` smooth the measurements. `speculation_k.py` and
`fallback.py` choose K, and `unload.py` the replicas that run without the draft. `scale.py`, `demand.py` and
`capacity.py` choose the number of replicas.
"""
