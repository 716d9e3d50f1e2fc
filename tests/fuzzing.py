"""Seeded requests, valid and not, drawn from a server's own OpenAPI schema."""

import json
from collections import Counter
from contextlib import suppress

import hypothesis
import schemathesis
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

CHECKS = [
    not_a_server_error,
    status_code_conformance,
    content_type_conformance,
    response_schema_conformance,
]


def fuzz(client, paths, examples, seed=0, **enough):
    """Try the routes that match `paths`, and count the statuses.

    A drawn body nearly always has some field that gets it refused. So each of its fields is
    also sent beside nothing but `enough`, which lets it reach the model.
    """
    schema = schemathesis.openapi.from_dict(client.json("/openapi.json"))
    key = {name: value for name, value in client.headers.items() if name == "authorization"}
    statuses, tried = Counter(), set()

    def send(case):
        answer = case.call(client.server.url, headers=key, timeout=120)
        case.validate_response(answer, CHECKS)
        statuses[answer.status_code] += 1

    def attempt(case):
        body = case.body if isinstance(case.body, dict) else {}
        if isinstance(steps := body.get("num_inference_steps"), int) and 4 < steps < 10**6:
            body["num_inference_steps"] = 4
        send(case)
        for name, value in body.items() if case.media_type == "application/json" else ():
            if (field := json.dumps([name, value])) not in tried:
                tried.add(field)
                send(case.operation.Case(body={**enough, name: value}, media_type=case.media_type))

    settings = hypothesis.settings(
        max_examples=examples,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    for found in schema.include(path_regex=paths).get_all_operations():
        for mode in schemathesis.GenerationMode:
            cases = found.ok().as_strategy(mode, headers=key)
            with suppress(hypothesis.errors.Unsatisfiable):  # nothing to get wrong on this route
                hypothesis.seed(seed)(settings(hypothesis.given(cases)(attempt)))()
    return statuses
