"""`evo devices`."""

import json

from evo.cli import options
from evo.text import table


def devices(profiles: options.Profiles = None, as_json: options.Json = False) -> None:
    """List the devices: their formats (the preferred one first), and whether they are real."""
    from evo.devices.catalogue import Catalogue

    catalogue = Catalogue(profiles or ())
    found = [
        (name, formats, catalogue.availability(name)) for name, formats in catalogue.formats.items()
    ]
    if as_json:
        print(json.dumps([{"name": n, "formats": formats, **vars(a)} for n, formats, a in found]))
    else:
        rows = [(name, ", ".join(formats), a.status, a.reason) for name, formats, a in found]
        print(table(("device", "formats", "status", "why"), rows))
