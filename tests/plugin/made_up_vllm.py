"""The source of a made-up vLLM, which passes the checks at start."""

from specfleet_vllm.compatibility import CAPTURE_RELIANCES, RELIANCES


def write_package(folder):
    """Writes definitions that only mention what the plugin relies on, and returns the folder."""
    files = {}
    for reliance in (*RELIANCES, *CAPTURE_RELIANCES):
        owner, _, method = reliance.definition.partition(".")
        names = ", ".join(reliance.names.split())
        lines = files.setdefault(reliance.file, {}).setdefault(owner, [f"class {owner}:"])
        lines.append(f"    def {method}(self): {names}" if method else f"    {names}")
    for file, classes in files.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text("\n".join(line for lines in classes.values() for line in lines))
    return folder
