"""`hsdump feed`: an HTTP server that gives trainers hidden states, from a bounded cache."""

from hsdump.common.listening import FEED_KEY_VARIABLE
from hsdump.common.tasks import run_to_end
from hsdump.common.terminal import log
from hsdump.jobs.feed.connections import listen
from hsdump.jobs.feed.options import FeedConfig


def feed(config: FeedConfig) -> None:
    """Serve until a signal or the deadline."""
    if not config.key:
        config.allow_without_key(config.host, FEED_KEY_VARIABLE)
    # The port opens before the slow imports: speculators drops a sample if it cannot connect.
    with listen(config.host, config.port) as listener:
        log(f"Listening on {config.host}:{config.port}. /health answers 200 once it is ready.")
        from hsdump.jobs.feed.backends import backend_of
        from hsdump.jobs.feed.server import serve

        run_to_end(serve(config, backend_of(config), listener))
