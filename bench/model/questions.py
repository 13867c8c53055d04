"""The questions, model-written, and how an answer is checked.

Answers are computed from the servers' data. Every other question is held out from tuning.
"""

import re
from collections import Counter
from collections.abc import Iterable
from decimal import Decimal

from msgspec import Struct

from bench.model.helpdesk import ACCOUNTS, TICKETS
from bench.model.servers import COMMITS, OPEN_ORDERS
from toolcell.demo.orders import make_orders

_NUMBER = re.compile(r"(?<![\w.])\d+(?:,\d{3})*(?:\.\d+)?")
_WORDS = "zero one two three four five six seven eight nine ten".split()  # noqa: SIM905
_MAX_ANSWER = 600


class Question(Struct, frozen=True):
    """`answer` is a number, a text, or a tuple of spellings. `rivals` must not appear beside it."""

    server: str
    text: str
    answer: int | Decimal | str | tuple[str, ...]
    rivals: Iterable[str] = ()

    def accepts(self, reply: str) -> bool:
        """Code or a long dump is no answer, even if the value is somewhere in it."""
        if len(reply) > _MAX_ANSWER or "```" in reply:
            return False
        if isinstance(self.answer, int | Decimal):
            return any(abs(number - self.answer) < Decimal("0.0051") for number in _numbers(reply))
        right = (self.answer,) if isinstance(self.answer, str) else self.answer
        wrong = [r for r in self.rivals if r not in right and not _says(self.text, r)]
        return any(_says(reply, r) for r in right) and not any(_says(reply, w) for w in wrong)


def _numbers(text: str) -> list[Decimal]:
    written = [Decimal(found.replace(",", "")) for found in _NUMBER.findall(text)]
    return written + [Decimal(n) for n, word in enumerate(_WORDS) if n > 1 and _says(text, word)]


def _says(text: str, phrase: str) -> bool:
    return re.search(rf"(?<![\w-]){re.escape(phrase)}(?![\w-])", text, re.IGNORECASE) is not None


def _commonest(values: Iterable[str]) -> tuple[str, list[str]]:
    (first, most), (_, second), *_ = (counts := Counter(values)).most_common()
    assert most > second
    return first, list(counts)


def _orders() -> list[tuple]:
    rows = make_orders(OPEN_ORDERS)
    by_id = {row["id"]: row for row in rows}
    opened, paid, cancelled = (
        [row for row in rows if row["status"] == status] for status in ("open", "paid", "cancelled")
    )

    def totals(orders: Iterable[dict]) -> list[Decimal]:
        return [Decimal(order["total"]) for order in orders]

    return [
        ("Who is the customer of order ord_000042?", by_id["ord_000042"]["customer"]),
        ("What is the total of order ord_001234?", Decimal(by_id["ord_001234"]["total"])),
        ("How many paid orders are there?", len(paid)),
        ("How many open orders do we have?", len(opened)),
        ("What do the cancelled orders add up to?", sum(totals(cancelled))),
        ("What is the average total of a paid order?", sum(totals(paid)) / len(paid)),
        (
            "How many open orders are in the north region?",
            sum(row["region"] == "north" for row in opened),
        ),
        (
            "How many open orders does Maple Labs have?",
            sum(row["customer"] == "Maple Labs" for row in opened),
        ),
        ("What is the largest total among the paid orders?", max(totals(paid))),
        (
            "What is the id of the smallest cancelled order?",
            min(cancelled, key=lambda row: Decimal(row["total"]))["id"],
        ),
        ("Which region has the most paid orders?", *_commonest(row["region"] for row in paid)),
        (
            "Which customer has the most open orders?",
            *_commonest(row["customer"] for row in opened),
        ),
        (
            "How many open orders were due before 2026-01-01?",
            sum(row["due_date"] < "2026-01-01" for row in opened),
        ),
        ("How many paid orders are for more than 4000?", sum(t > 4000 for t in totals(paid))),
    ]


def _helpdesk() -> list[tuple]:
    tickets, accounts = {t.id: t for t in TICKETS}, {a.id: a for a in ACCOUNTS}
    names = [account.name for account in ACCOUNTS]
    return [
        ("What is the subject of ticket 517?", tickets[517].subject),
        ("Which team handles ticket 540?", tickets[540].team, {t.team for t in TICKETS}),
        ("In which city is account 14?", accounts[14].address.city),
        ("Which country is account 13 in?", accounts[13].address.country),
        ("How many tickets are urgent?", sum(t.priority == "urgent" for t in TICKETS)),
        ("How many tickets have been solved?", sum(t.status == "solved" for t in TICKETS)),
        ("Which account has the most seats?", max(ACCOUNTS, key=lambda a: a.seats).name, names),
        (
            "How many seats do the enterprise accounts have together?",
            sum(a.seats for a in ACCOUNTS if a.plan == "enterprise"),
        ),
        (
            "How many minutes were spent on the billing team's tickets?",
            sum(t.minutes_spent for t in TICKETS if t.team == "billing"),
        ),
        ("Which ticket took the most time?", max(TICKETS, key=lambda t: t.minutes_spent).id),
        (
            "What is the name of the account that opened ticket 533?",
            accounts[tickets[533].account_id].name,
            names,
        ),
        (
            "What plan is the customer with ticket 558 on?",
            accounts[tickets[558].account_id].plan,
            {account.plan for account in ACCOUNTS},
        ),
        (
            "How many accounts are in France?",
            sum(account.address.country == "France" for account in ACCOUNTS),
        ),
        (
            "How many tickets have Login in their subject?",
            sum("Login" in ticket.subject for ticket in TICKETS),
        ),
    ]


def _clock(hour: int, minute: int) -> tuple[str, ...]:
    half = f"{hour % 12}:{minute:02} {'PM' if hour >= 12 else 'AM'}"
    return f"{hour}:{minute:02}", f"{hour:02}:{minute:02}", half


def _time() -> list[tuple]:
    """None of these zones changes its clocks, so the answers hold on any day."""
    return [
        ("What time is it in Tokyo when it is 09:00 in Dubai?", _clock(14, 0)),
        ("A call starts at 16:30 in Singapore. What time is that in Nairobi?", _clock(11, 30)),
        ("Convert 08:15 from America/Lima to Africa/Lagos.", _clock(14, 15)),
        ("Convert 10:00 UTC to Asia/Kathmandu time.", _clock(15, 45)),
        ("By how many hours is Asia/Seoul ahead of Asia/Riyadh?", 6),
        ("How many hours is America/Bogota behind Asia/Bangkok?", 12),
    ]


def _git() -> list[tuple]:
    authors = {author for author, *_ in COMMITS}
    return [
        ("Which branch is checked out?", "trunk", ["dark-mode", "gift-cards"]),
        ("Which file has changes that are not staged?", "tax.py"),
        ("What is the message of the latest commit?", COMMITS[-1][4], [c[4] for c in COMMITS]),
        ("Who wrote the most recent commit?", COMMITS[-1][0], authors),
        ("Which file is untracked?", "notes.txt"),
        ("How many local branches are there?", 3),
        ("How many commits are there?", len(COMMITS)),
        ("Who made the commit about sales tax?", "pay-team", authors),
        ("What does the file VERSION say at HEAD?", "2.7.4"),
        ("What is RATE changed to in the unstaged changes?", Decimal("0.21")),
    ]


def questions(half: str) -> list[Question]:
    """`half` is `tune`, `held-out` or `all`."""
    asked = {"orders": _orders(), "helpdesk": _helpdesk(), "time": _time(), "git": _git()}
    every = [Question(server, *row) for server, rows in asked.items() for row in rows]
    return {"tune": every[::2], "held-out": every[1::2], "all": every}[half]
