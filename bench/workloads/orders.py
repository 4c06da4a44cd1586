"""orders.py train|test : a service that validates orders, converts them to XML and back, and totals them."""

import datetime
import random
import sys
from importlib import import_module
from typing import Any

# The linters run without these packages.
etree, numpy, orjson, pydantic = map(import_module, ["lxml.etree", "numpy", "orjson", "pydantic"])

Line = pydantic.create_model(
    "Line", sku=(str, pydantic.Field(pattern=r"^[A-Z]+-\d+$")), count=(int, pydantic.Field(gt=0)), price=(float, ...)
)
Order = pydantic.create_model(
    "Order",
    number=(int, ...),
    placed=(datetime.datetime, ...),
    customer=(str, pydantic.Field(max_length=60)),
    tags=(dict[str, str | int], {}),
    lines=(list[Line], ...),  # type: ignore[valid-type]
)


def request(chance: random.Random, number: int, longest: int) -> Any:
    lines = [
        {
            "sku": f"{chance.choice(['AB', 'XYZ', 'Q'])}-{chance.randrange(9999)}",
            "count": 1 + n,
            "price": chance.random(),
        }
        for n in range(chance.randrange(1, longest))
    ]
    placed = f"2024-{chance.randrange(1, 13):02}-{chance.randrange(1, 29):02}T10:00:00Z"
    tags = {f"k{n}": chance.choice([n, f"v{n}"]) for n in range(number % 4)}
    return orjson.dumps({"number": number, "placed": placed, "customer": f"Ü {number}", "tags": tags, "lines": lines})


def serve(body: bytes) -> Any:
    order = Order.model_validate(orjson.loads(body))
    root = etree.Element("order", number=str(order.number), placed=order.placed.isoformat())
    for line in order.lines:
        etree.SubElement(root, "line", sku=line.sku, count=str(line.count)).text = repr(line.price)
    document = etree.fromstring(etree.tostring(root))
    prices = numpy.array([float(text) for text in document.xpath("line/text()")])
    counts = numpy.array(document.xpath("line/@count"), dtype=numpy.int64)
    totals = {"sum": (prices * counts).sum(), "top": numpy.sort(prices)[-3:], "mean": prices[counts > 0].mean()}
    return orjson.dumps(order.model_dump(mode="json") | totals, option=orjson.OPT_SERIALIZE_NUMPY)


def main(phase: str) -> None:
    chance, longest = random.Random(phase), {"train": 8, "test": 12}[phase]
    for number in range(4000):
        sys.stdout.buffer.write(serve(request(chance, number, longest)))


main(sys.argv[1])
