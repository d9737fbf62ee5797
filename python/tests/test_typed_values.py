"""Models, dataclasses and other annotated values, in retries and in recorded results."""

from __future__ import annotations

import dataclasses
import enum
import io
import subprocess
import sys
from collections.abc import Callable, Iterable
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypedDict
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel, ConfigDict, Field, SecretStr, computed_field, create_model

import keelog

if TYPE_CHECKING:
    from collections import OrderedDict


class Currency(str, enum.Enum):
    EUR = "EUR"


class Status(enum.Enum):
    PAID = 1


class Receipt(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    order_id: int = Field(alias="orderId")
    total: Decimal
    pdf: bytes
    issued: datetime

    @computed_field
    @property
    def label(self) -> str:
        return f"#{self.order_id}"


class PrioritizedReceipt(Receipt):
    priority: int


class Account(BaseModel):
    token: SecretStr


class Node(BaseModel):
    children: list[Node] = []


class Address(TypedDict):
    lines: list[str]


@dataclasses.dataclass
class Shipment:
    receipts: list[Receipt]
    status: Status


NOW = datetime(2026, 3, 1, 12, 30, 1, 5, tzinfo=timezone(timedelta(hours=2)))
RECEIPT = Receipt(orderId=1, total=Decimal("9.90"), pdf=b"%PDF\xff\x00", issued=NOW)
VALUES = [
    (Receipt, RECEIPT),
    (Receipt, RECEIPT.model_copy(update={"pdf": b"text"})),
    (Shipment, Shipment([RECEIPT], Status.PAID)),
    (Node, Node(children=[Node()])),
    (Currency, Currency.EUR),
    (Literal[Currency.EUR], Currency.EUR),
    (datetime, NOW),
    (date | None, date(2026, 3, 1)),
    (timedelta, timedelta(days=1, microseconds=1)),
    (Annotated[Decimal, Field(gt=0)], Decimal("0.10000000000000000000001")),
    (UUID, UUID(int=7)),
    (bytes, bytes(range(256))),
    (Path, Path("/a/b")),
    (tuple[int, str], (1, "a")),
    (frozenset[str], frozenset("abc")),
    (dict[int, list[Decimal]], {1: [Decimal(2)]}),
    (Address, {"lines": ["a"]}),
    (Iterable[str], ["a"]),
]


def annotate(function, **annotations):
    function.__annotations__ = annotations
    return function


@pytest.mark.parametrize(("annotation", "value"), VALUES, ids=lambda it: type(it).__name__)
def test_a_retry_gets_the_annotated_type(log, annotation, value):
    received = []

    def pay(value):
        received.append(value)
        if len(received) == 1:
            raise ConnectionResetError
        return value

    annotate(pay, value=annotation, **{"return": annotation})
    tool = keelog.tool(mode="idempotent")(pay)
    with pytest.raises(ConnectionResetError), log.run("s"):
        tool(value)
    [(run, history)] = log.recover_all([tool]).resumed
    run.end()
    assert received[0] is value
    assert (type(received[1]), received[1]) == (type(value), value)
    assert history[-1]["result"] == history[0]["args"]["value"]


@pytest.mark.parametrize(("annotation", "value"), VALUES, ids=lambda it: type(it).__name__)
def test_a_recorded_result_has_the_annotated_type(log, annotation, value):
    results = [value]
    pay = annotate(lambda value: results.pop(), value=annotation, **{"return": annotation})
    tool = log.tool(key=lambda: "k", name="pay")(pay)
    assert tool(value) is value
    replayed = tool(value)
    assert (type(replayed), replayed) == (type(value), value)


def test_the_stored_form_is_readable_json(log):
    @keelog.tool
    def pay(tags: set[str]) -> Receipt:
        return RECEIPT

    with log.run("s"):
        pay(set("hgfedcba"))
    call, response = log.history("s")
    assert call["args"] == {"tags": list("abcdefgh")}
    assert response["result"] == {
        "order_id": 1,
        "total": "9.90",
        "pdf": {"$base64": "JVBERv8A"},
        "issued": "2026-03-01T12:30:01.000005+02:00",
    }


@pytest.mark.parametrize("is_keyed", [False, True], ids=["plain", "keyed"])
@pytest.mark.parametrize(
    ("annotations", "value"),
    [
        ({}, NOW),
        ({"value": dict[str, Any]}, {"at": NOW}),
        ({"value": SecretStr}, SecretStr("hunter2")),
        ({"value": Account}, Account(token="hunter2")),
        (
            {"value": Receipt},
            PrioritizedReceipt(**RECEIPT.model_dump(round_trip=True, by_alias=True), priority=1),
        ),
        ({"value": datetime}, NOW.isoformat()),
        ({"value": io.StringIO}, io.StringIO()),
        ({"value": "Undefined"}, Currency.EUR),
        ({"value": Iterable[Decimal]}, iter([Decimal(1)])),
        ({"return": io.StringIO}, 1),
        ({"return": SecretStr}, 1),
        ({"return": list[Account]}, 1),
        ({"return": Callable[[], int]}, 1),
        ({"return": Iterable[Receipt]}, 1),
    ],
    ids=range(14),
)
def test_what_cannot_be_restored_is_refused_before_the_effect(log, annotations, value, is_keyed):
    pay = annotate(lambda value: pytest.fail("it ran"), **annotations)
    tool = (log.tool(key=lambda: "k", name="pay") if is_keyed else keelog.tool(name="pay"))(pay)
    with log.run("s"), pytest.raises(TypeError, match=r"of tool pay.* cannot be stored") as raised:
        tool(value)
    assert "hunter2" not in str(raised.value)
    assert [event["type"] for _, event in log.all_events()] == ["run_started", "run_ended"]


def test_a_result_that_its_annotation_does_not_describe_is_still_recorded(log):
    @log.tool(key=lambda: "k")
    def pay() -> dict:
        return {"at": NOW.date(), "rows": [Shipment([], Status.PAID)]}

    assert pay()["at"] == NOW.date()
    assert pay() == {"at": "2026-03-01", "rows": [{"receipts": [], "status": 1}]}


def test_an_annotation_for_type_checkers_only_is_refused_where_a_result_is_replayed(log):
    def pay(options: OrderedDict) -> OrderedDict:
        return options

    with log.run("s"):
        assert keelog.tool(pay)({"a": 1}) == {"a": 1}
    with pytest.raises(TypeError, match="'OrderedDict' is not defined"):
        log.tool(key=lambda: "k")(pay)({"a": 1})


def test_a_datetime_in_a_repeated_hour_is_accepted(log):
    issued = datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin"))
    shipment = Shipment([RECEIPT.model_copy(update={"issued": issued})], Status.PAID)
    tool = log.tool(key=lambda: "k", name="ship")(annotate(lambda it: 1, it=Shipment))
    assert tool(shipment) == 1


def test_a_local_class_can_be_an_annotation(log):
    @dataclasses.dataclass
    class Refund:
        amount: int

    @log.tool(key=lambda: "k")
    def pay(refund: Refund) -> list[Refund]:
        return [refund]

    assert pay(Refund(1)) == pay(Refund(1)) == [Refund(1)]


def test_a_models_arguments_are_converted_or_denied(log):
    def pay(amount: Decimal, on: date = None) -> str:  # noqa: RUF013
        return repr((amount, on))

    with log.run("s") as run:
        call = run.tool_call("c1", "pay", '{"amount": "1.50", "on": null}')
        assert call.execute(pay) == "(Decimal('1.50'), None)"
        with pytest.raises(keelog.ToolFailed, match="bad arguments"):
            run.tool_call("c2", "pay", {"amount": "much"}).execute(pay)


@pytest.mark.parametrize(("settled", "expected"), [(RECEIPT, RECEIPT), ("by phone", "by phone")])
def test_a_settled_result_is_returned_whether_or_not_it_fits(log, settled, expected):
    errors = [ConnectionResetError()]

    @log.tool(key=lambda: "k")
    def pay() -> Receipt:
        raise errors.pop()

    with pytest.raises(keelog.OutcomeUnknown) as raised:
        pay()
    log.settle(raised.value.session, raised.value.call_id, result=settled)
    assert pay() == expected


def test_plain_annotations_do_not_import_pydantic(path):
    program = f"""
import sys, keelog
@keelog.Log({str(path)!r}).tool(key=lambda order: order)
def pay(order: int, tags: list[str] | None = None) -> dict[str, float]:
    return {{"total": 1.5}}
assert pay(1) == pay(1) and "pydantic" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("build_class", ["dataclass", "model"])
def test_a_union_that_json_cannot_tell_apart_is_refused_before_the_effect(log, build_class):
    approved, declined = (
        dataclasses.make_dataclass(name, [("order", int)])
        if build_class == "dataclass"
        else create_model(name, order=int)
        for name in ("Approved", "Declined")
    )

    def pay():
        pytest.fail("pay ran")

    pay.__annotations__["return"] = list[approved | declined]
    with pytest.raises(TypeError, match="Approved and Declined"):
        log.tool(key=lambda: 1)(pay)()
