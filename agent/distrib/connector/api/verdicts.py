"""A broadcast's report as an HTTP answer. Only work that is done and ok gets status 200."""

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from distrib.connector.api.wire import Problem
from distrib.connector.protocol import CODES, json_answer
from distrib.fleet.model.reports import Report


def verdict(report: Report, has_waited: bool, request: Request) -> Response:
    place = f"{request.scope['root_path']}/v1/broadcasts/{report.id}"
    state, status, error = "pending", 202, None
    if report.exit_code == 0:
        state, status = "ok", 200
    elif report.exit_code == 1:
        state, status = "failed", 424
        where = (
            "results"
            + " and left_out" * bool(report.left_out)
            + " and behind" * bool(report.behind)
        )
        error = Problem(CODES[status], f"{report.command} has failed: see {where}")
    elif has_waited:
        status = 504
        advice = f"it is stored, so follow {place} and do not send it again"
        error = Problem(CODES[status], f"{report.command} has not finished everywhere: {advice}")
    data = {"state": state, **report.as_dict(), "error": error}
    return json_answer(data, status, {"Location": place})


def without_outputs(report: Report) -> Report:
    results = {
        name: replace(it, output="", truncated=True) if it.output else it
        for name, it in report.results.items()
    }
    return replace(report, results=results)
