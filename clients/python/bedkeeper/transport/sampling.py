"""Drops the traces of polls, which would bury those that people look for."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace.sampling import Decision, Sampler, SamplingResult


class WithoutPolls(Sampler):
    """A poll is kept only as part of a trace that something else began."""

    def __init__(self, configured: Sampler, polls: Container[str]) -> None:
        self._configured, self._polls = configured, polls

    def should_sample(
        self, parent_context: Context | None, trace_id: int, name: str, kind: Any = None, *more: Any, **named: Any
    ) -> SamplingResult:
        is_root = not trace.get_current_span(parent_context).get_span_context().is_valid
        # A query or a call that is made outside any command, call or job is a poll or a chore.
        if is_root and (kind is trace.SpanKind.CLIENT or name in self._polls):
            return SamplingResult(Decision.DROP)
        return self._configured.should_sample(parent_context, trace_id, name, kind, *more, **named)

    def get_description(self) -> str:
        return f"WithoutPolls{{{self._configured.get_description()}}}"
