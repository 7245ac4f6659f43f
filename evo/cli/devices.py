"""`evo devices`."""

import json

from evo.cli import options
from evo.cli.console import print_text
from evo.text import table


def devices(profiles: options.Profiles = None, as_json: options.Json = False) -> None:
    """List the devices and their formats (the preferred one first), and try each real one."""
    from evo.devices.catalogue import Catalogue
    from evo.devices.survey import survey

    found = list(survey(Catalogue(profiles or ())))
    rows = [(x.name, ", ".join(x.formats), x.status, x.backend or "-", x.reason) for x in found]
    header = "device", "formats", "status", "backend", "why"
    print_text(json.dumps([vars(each) for each in found]) if as_json else table(header, rows))
