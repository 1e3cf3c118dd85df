"""Write rows of a structured task: a customer's message, and its fields as JSON.

    python benchmarks/support_messages.py 400 > messages.jsonl

The phrases are model-written, and the rows are drawn from them with a fixed seed.
"""

import json
import random
import sys

REQUESTS = {
    "refund": (
        "I want my money back for the {item}, order {order}.",
        "Order {order}: please reimburse me for the {item}.",
        "The {item} from order {order} is useless, so return my payment.",
    ),
    "track": (
        "Where is the {item} of order {order}?",
        "Order {order} has not come, and I am waiting for the {item}.",
        "When will my {item} arrive? The order is {order}.",
    ),
    "cancel": (
        "Do not send the {item} of order {order}.",
        "I placed order {order} by mistake and need no {item}.",
        "Please stop order {order}, the one with the {item}.",
    ),
    "exchange": (
        "The {item} in order {order} is too small; can I have a larger one?",
        "Order {order}: swap the {item} for a blue one.",
        "Send me another {item} in place of the one from order {order}.",
    ),
}
ITEMS = (
    "kettle", "desk lamp", "backpack", "rain jacket", "keyboard", "frying pan", "tent", "wool blanket",
    "monitor", "bicycle helmet", "coffee grinder", "suitcase", "yoga mat", "toaster", "bookshelf", "umbrella",
)  # fmt: skip
NAMES = ("Anna", "Boris", "Chen", "Dasha", "Emil", "Farah", "Grace", "Hana", "Ivan", "Jisoo", "Minho", "Olga")
CLOSINGS = {"It cannot wait!": True, "Answer today.": True, "No hurry.": False, "Thanks.": False}


def row(draw: random.Random) -> dict[str, str]:
    intent, item, name = draw.choice(list(REQUESTS)), draw.choice(ITEMS), draw.choice(NAMES)
    order, closing = draw.randrange(10_000, 100_000), draw.choice(list(CLOSINGS))
    request = draw.choice(REQUESTS[intent]).format(item=item, order=order)
    fields = {"intent": intent, "order": order, "item": item, "urgent": CLOSINGS[closing]}
    return {"prompt": f"This is {name}. {request} {closing}", "completion": json.dumps(fields)}


if __name__ == "__main__":
    generator = random.Random(0)
    for _ in range(int(sys.argv[1])):
        print(json.dumps(row(generator)))
