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


def poison_free_pages(engine):
    """Fills each page with NaN as soon as nothing may read it any more, and returns the engine."""
    pool = engine.pool
    take = pool.take
    release = pool.release

    def poison(page):
        engine.runner._kernels.flush()
        engine.runner._cache.memory[page] = 255
        return page

    def poisoning_release(page):
        release(page)
        if not (pool.references(page) or pool.key_of(page)):
            poison(page)

    engine.runner._cache.memory.fill_(255)
    pool.take = lambda: poison(take())
    pool.release = poisoning_release
    return engine


def pages_in_use(engine):
    return engine.pool.pages - engine.pool.free
