"""Why a model cannot be fetched. No message holds a credential."""


class FetchError(Exception):
    """The cause lasts until somebody acts. The message names it, and the remedy."""


class Outage(FetchError):
    """The store or the network has failed, and the same fetch may yet work."""


class Changed(FetchError):
    """The model changed in its store during the download."""


class Corrupt(FetchError):
    """A file does not match its digest."""


class Abandoned(FetchError):
    """The download was told to stop."""


class NoRanges(Exception):
    """The store can send a blob only from its start."""
