"""Every exception has a stable `code`, which survives pickling."""

from __future__ import annotations

import pickle
from collections.abc import Callable

import pytest

import keelog

EVENT = {"session": "s", "run": "r", "type": "user_message", "content": "Hi"}


@pytest.mark.parametrize(
    ("action", "error_type", "code"),
    [
        (lambda log: log.plan("missing"), keelog.NoSuchSession, "no_such_session"),
        (lambda log: log.append([{**EVENT, "seq": 7}]), keelog.Refused, "wrong_seq"),
        (lambda log: log.append([{**EVENT, "type": "x"}]), ValueError, "unknown_type"),
        (lambda log: log.append([{**EVENT, "content": {1}}]), TypeError, "invalid_json"),
        (lambda log: log.append(EVENT), TypeError, "invalid_argument"),
        (lambda log: (log.close(), log.append([EVENT])), keelog.StorageError, "closed"),
        (lambda log: keelog.operation(), keelog.Refused, "no_current_operation"),
    ],
)
def test_raised_error_has_code(
    log: keelog.Log, action: Callable[[keelog.Log], object], error_type: type[Exception], code: str
) -> None:
    with pytest.raises(error_type) as raised:
        action(log)
    for error in raised.value, pickle.loads(pickle.dumps(raised.value)):
        assert (type(error), error.code, str(error)) == (error_type, code, str(raised.value))


@pytest.mark.parametrize(
    ("error_type", "code"),
    [
        (keelog.OutcomeUnknown, "outcome_unknown"),
        (keelog.UnstorableResult, "unstorable_result"),
        (keelog.ToolFailed, "tool_failed"),
    ],
)
def test_exception_class_has_default_code(error_type: type[keelog.Error], code: str) -> None:
    assert pickle.loads(pickle.dumps(error_type("message"))).code == code
