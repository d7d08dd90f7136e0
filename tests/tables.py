"""Tables that are no files."""

import io

from sweeps.data.files.formats import SourceFile


def records_in(text, name, wanted=()):
    """The numbered rows that a file of this name and text gives."""
    return list(SourceFile(name, lambda: io.BytesIO(text.encode())).records(wanted))
