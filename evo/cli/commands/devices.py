"""The `evo devices` command."""

from evo.cli import options
from evo.cli.console import print_report


def devices(profiles: options.Profiles = None, as_json: options.Json = False) -> None:
    """List the devices and their formats (the preferred one first), and try each real one."""
    from evo.backends.catalogue import Catalogue
    from evo.backends.survey import survey

    print_report(survey(Catalogue(profiles or ())), as_json)
