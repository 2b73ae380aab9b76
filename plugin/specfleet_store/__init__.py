"""The store of captured replies and learned drafts, which both runtimes and the trainer share.

It is mounted into vLLM's image beside the plugin, so it imports only the standard library, boto3 and requests.

    samples/TIME-RANDOM-TOKENS.jsonl    see samples.py
    drafts/LINEAGE/vNUMBER/             an ordinary checkpoint; see drafts.py

`weights/` fetches models from buckets and registries.
"""
