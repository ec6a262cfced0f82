"""`vaezoo list`."""

from argparse import Namespace

from .._registry import RECORDS
from .report import table


def run(args: Namespace) -> int:
    rows = [["name", "family", "compression", "channels", "licence", "model card"]]
    for record in RECORDS.values():
        card = (record.card or "ships with vaezoo") + " (gated)" * record.gated
        rows.append([record.name, *map(str, record.summary), record.licence, card])
    print(table(rows))
    return 0
