"""What both runtimes and the trainer share: above all, the store of captured replies and learned drafts.

It is mounted into vLLM's image beside the plugin, so it imports only the standard library, boto3 and requests.

    samples/TIME-RANDOM-TOKENS.jsonl    see samples.py
    drafts/LINEAGE/vNUMBER/             an ordinary checkpoint; see drafts.py

`weights/` fetches models from buckets and registries. The measures on which the runtimes must agree are here too: a
target's score in `bits_per_byte.py`, and the time that speculation saves in `savings.py` and `baseline.py`.
"""
