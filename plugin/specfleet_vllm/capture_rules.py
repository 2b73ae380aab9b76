"""Which requests may be captured. A route that is not listed here, or a body that cannot be read, never is."""

import json
import re

_PATHS = re.compile(r"/v1/(completions|chat/completions(/batch)?|messages|responses)|/invocations")
"""`/inference/v1/generate` is left out, since the body that `/render` makes for it has lost the client's `store`."""


def may_capture(path: str, body: bytes) -> bool:
    """Judges the body as the client sent it, before `cache_scope.py` has put an end user into its salt."""
    if not _PATHS.fullmatch(path):
        return False
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        return False
    return (
        isinstance(document, dict)
        and document.get("cache_salt") is None
        and document.get("store") in (None, True)  # vLLM also reads "false", "no" and 0 as false.
        and not document.get("previous_response_id")  # Its prompt holds an earlier request, which may have had a salt.
        and not document.get("use_beam_search")  # vLLM runs each token of each beam as a request.
    )
