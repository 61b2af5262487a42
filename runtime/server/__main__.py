"""The background server's entry point."""

import traceback

from fireside.runtime.core import child, logfile
from fireside.runtime.server import run

# Both are the log, for a failed import. Windows cannot delete the log while they hold it open.
child.redirect_to_null(1, 2)
try:
    run.until_done(run.serve_in_background())
except Exception:
    logfile.append(traceback.format_exc())
    raise
