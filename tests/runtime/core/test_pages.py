"""Anonymous pages, on this system."""

import mmap
import sys

import numpy as np

from fireside.runtime.core.system.pages import Pages


def test_a_release_touches_only_its_own_pages_which_can_then_be_written_again():
    page = mmap.PAGESIZE
    pages = Pages(4 * page + 100)
    data = np.frombuffer(pages.data, np.uint8)
    assert len(data) == 4 * page + 100 and not data.any()
    data[:] = 1
    pages.release(page, 2 * page)
    pages.release(4 * page, 100)
    assert data[:page].all() and data[3 * page : 4 * page].all()
    # macOS takes the pages only when it needs them.
    assert data.sum() == 2 * page or sys.platform == "darwin"
    data[:] = 2
    assert (data == 2).all()
