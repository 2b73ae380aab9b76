"""What the operator of release 0.2.0 stored and rendered. Its own code wrote these files, so they never change."""

import json

from tests.support.paths import ROOT

_FOLDER = ROOT / "tests/fixtures/release-0.2.0/resources"

STORED = {path.stem: json.loads(path.read_text()) for path in sorted(_FOLDER.glob("*.json"))}
"""By the resource's name:

- `resource`: the resource with its status, after a history of passes over modelled pods
- `children`: the objects that the next pass rendered, which saw no pod
- `nextPass`: the time of that pass, and the status that it built
- `leader` and `workers`: for a replica of several pods, a leader and the StatefulSet rendered for it
"""
IMAGE = "specfleet-engine:0.2.0"
TOKEN = "token-of-the-fixture"
