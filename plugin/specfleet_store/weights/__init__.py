"""Fetches a model from an S3 bucket or an OCI registry into the model cache, for both runtimes.

Start at `download.py`. Beside the standard library, this imports only `requests`, and boto3 for a bucket.
"""
