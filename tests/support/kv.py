PAGE_BYTES = 16 * 2 * 2 * 2 * 16 * 4
"""Of the tiny target, in float32."""


def push_out(engine):
    """Takes every page once, as other requests would."""
    for page in [engine.pool.take() for _ in range(engine.pool.pages)]:
        engine.pool.release(page)


def watch_target(engine):
    """A list that gains the positions of the known tokens that the target computes."""
    computed = []
    runner = engine.runner
    logits = runner.logits

    def recording(plan):
        computed.extend(position for span in plan for position in span.positions[: span.context_len - span.start])
        return logits(plan)

    runner.logits = recording
    return computed
