"""A real server that may start a grader's processes."""

import multiprocessing

from tests import launch


def serve_with_workers(**settings):
    job = launch.Forked(1, _serve, **settings)
    return job, launch.url_of(job)


def _serve(**settings):
    multiprocessing.current_process().daemon = False  # A daemon may have no children.
    launch.command("serve", port=0, **settings)
